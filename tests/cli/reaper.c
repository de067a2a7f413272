// A stub of Steam's `reaper SteamLaunch AppId=N -- GAME [arguments]`.
#include <unistd.h>

int main(int argc, char **argv) { return argc > 4 ? execv(argv[4], argv + 4) : 2; }
