#include <cstdio>

extern "C" int sum_to(int last);

int main() { std::printf("%s %d\n", PROJECT_HASH, sum_to(100)); }
