// Usage: containers SEED SCALE
// Spawns and removes entities that are kept in the standard containers, and prints a checksum.

#include <cstdio>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

struct Entity {
    std::string name;
    std::vector<float> path;
    std::list<unsigned> effects;
    std::map<unsigned, std::string> inventory;
};

class World {
  public:
    explicit World(unsigned seed) : random(seed) {}

    void spawn(unsigned id) {
        const unsigned bits = random();
        auto entity = std::make_shared<Entity>();
        entity->name.assign(16 + bits % 48, 'n');
        for (unsigned step = 0; step < (bits >> 6) % 16; step++) entity->path.push_back(step);
        entity->effects.assign((bits >> 10) % 4, id);
        for (unsigned item = 0; item < (bits >> 12) % 4; item++) {
            entity->inventory.emplace(item, std::string(8 + (bits >> 14) % 40, 'i'));
        }
        events.emplace_back([entity] { return entity->name.size() + entity->path.size(); });
        entities.emplace(id, std::move(entity));
    }

    // Replaces random entities, and runs the queued events as a frame would.
    size_t play(size_t replacements) {
        const unsigned population = entities.size();
        size_t checksum = 0;
        for (size_t done = 0; done < replacements; done++) {
            const auto old = entities.find(random() % population);
            const unsigned id = old->first;
            checksum += old->second->effects.size() + old->second->inventory.size();
            entities.erase(old);
            spawn(id);
            for (; events.size() > 256; events.pop_front()) checksum += events.front()();
        }
        return checksum;
    }

  private:
    std::minstd_rand random;
    std::unordered_map<unsigned, std::shared_ptr<Entity>> entities;
    std::deque<std::function<size_t()>> events;
};

} // namespace

int main(int argc, char **argv) {
    if (argc != 3) {
        std::fputs("usage: containers SEED SCALE\n", stderr);
        return 2;
    }
    const double scale = std::stod(argv[2]);
    const size_t replacements = 1 + 400000 * scale;
    World world(std::stoul(argv[1]));
    for (unsigned id = 0; id <= 5000 * scale; id++) world.spawn(id);
    std::printf("%zu\n", world.play(replacements));
}
