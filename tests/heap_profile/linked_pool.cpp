// Leaks 720 frames of 40 KiB through the direct interface, so that malloc sees none of it.
#include <chrono>
#include <thread>

#include "tinymemmgr_new_delete.hpp"

char *volatile block;

int main() {
    auto start = std::chrono::steady_clock::now();
    for (int frame = 0; frame < 720; frame++) {
        for (int i = 0; i < 160; i++) block = new char[256](), block[0] = 1;
        std::this_thread::sleep_until(start + frame * std::chrono::microseconds(16667));
    }
}
