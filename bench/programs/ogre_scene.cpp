// Usage: ogre-scene SEED SCALE
// An Ogre scene with no window and no render system. Each frame some squads of nodes are destroyed,
// as many are created, and the rest move. Prints a checksum that no allocator can change.

#include <Ogre.h>

#include <cstdio>
#include <random>
#include <string>
#include <vector>

namespace {

class Scene {
  public:
    Scene(Ogre::SceneManager &manager, unsigned seed, size_t population)
        : manager(manager), random(seed) {
        while (squads.size() < population) squads.push_back(createSquad());
    }

    size_t playFrame() {
        size_t destroyed = 0;
        for (size_t replaced = 0; replaced <= squads.size() / 10; replaced++) {
            Ogre::SceneNode *&squad = squads[random() % squads.size()];
            destroyed += destroy(squad);
            squad = createSquad();
        }
        for (Ogre::SceneNode *squad : squads) squad->translate(0.1f, 0, 0);
        manager.getRootSceneNode()->_update(true, false);
        return destroyed;
    }

  private:
    // A leader with a few members, a light on some of them.
    Ogre::SceneNode *createSquad() {
        const std::string name = "level/enemies/squad-" + std::to_string(created++);
        Ogre::SceneNode *squad = manager.createSceneNode(name);
        // Ogre looks for a child by a linear search, so squads hang from sectors.
        if (created % 32 == 1 && sectors.size() < 32) {
            sectors.push_back(manager.getRootSceneNode()->createChildSceneNode());
        }
        sectors[random() % sectors.size()]->addChild(squad);
        for (unsigned members = 1 + random() % 6; members > 0; members--) {
            Ogre::SceneNode *member = squad->createChildSceneNode(Ogre::Vector3(members, 0, 0));
            const std::string role = name + "/member-" + std::to_string(members);
            member->getUserObjectBindings().setUserAny("role", Ogre::Any(role));
            if (random() % 4 == 0) member->attachObject(manager.createLight(role));
        }
        return squad;
    }

    // Returns the number of nodes and lights that went.
    size_t destroy(Ogre::SceneNode *node) {
        size_t destroyed = 1 + node->numAttachedObjects();
        while (node->numChildren() > 0) {
            destroyed += destroy(static_cast<Ogre::SceneNode *>(node->getChild(0)));
        }
        while (node->numAttachedObjects() > 0) {
            manager.destroyMovableObject(node->getAttachedObject(0));
        }
        manager.destroySceneNode(node);
        return destroyed;
    }

    Ogre::SceneManager &manager;
    std::minstd_rand random;
    std::vector<Ogre::SceneNode *> sectors, squads;
    size_t created = 0;
};

} // namespace

int main(int argc, char **argv) {
    if (argc != 3) {
        std::fputs("usage: ogre-scene SEED SCALE\n", stderr);
        return 2;
    }
    Ogre::LogManager logs;
    logs.createLog("", /*defaultLog=*/true, /*debuggerOutput=*/false, /*suppressFileOutput=*/true);
    Ogre::Root root("", "", "");
    Scene scene(*root.createSceneManager(), std::stoul(argv[1]), 1000);

    size_t checksum = 0;
    for (int frame = 0; frame < 800 * std::stod(argv[2]); frame++) checksum += scene.playFrame();
    std::printf("%zu\n", checksum);
}
