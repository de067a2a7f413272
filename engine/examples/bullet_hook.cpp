// Drops balls on a floor, with all of Bullet's memory going through tinymemmgr.

#include <cinttypes>
#include <cstdio>
#include <list>

#include <btBulletDynamicsCommon.h>
#include <tinymemmgr.hpp>

static void *allocate(size_t size, int alignment) {
    return tinymemmgr_alloc(size, static_cast<size_t>(alignment));
}

static void simulate() {
    btSphereShape ball_shape(0.5);
    btStaticPlaneShape floor_shape(btVector3(0, 1, 0), 0);
    btRigidBody floor(0, nullptr, &floor_shape);
    std::list<btRigidBody, tinymemmgr::allocator<btRigidBody>> balls;

    btDefaultCollisionConfiguration configuration;
    btCollisionDispatcher dispatcher(&configuration);
    btDbvtBroadphase broadphase;
    btSequentialImpulseConstraintSolver solver;
    btDiscreteDynamicsWorld world(&dispatcher, &broadphase, &solver, &configuration);

    world.addRigidBody(&floor);
    for (int index = 0; index < 400; index++) {
        balls.emplace_back(1, nullptr, &ball_shape);
        balls.back().translate(btVector3(index / 20 * 2, 2 + index % 3, index % 20 * 2));
        world.addRigidBody(&balls.back());
    }
    for (int frame = 0; frame < 120; frame++) world.stepSimulation(btScalar(1) / 60);

    int landed_count = 0;
    for (const btRigidBody &ball : balls)
        landed_count += btFabs(ball.getCenterOfMassPosition().y() - ball_shape.getRadius()) < 0.1;
    std::printf("balls on the floor: %d\n", landed_count);
    std::printf("blocks in use: %" PRIu64 "\n", tinymemmgr_statistics().held_blocks);
}

int main() {
    // Before Bullet allocates anything: it offsets the pointers of its own aligned blocks.
    btAlignedAllocSetCustomAligned(allocate, tinymemmgr_free);
    simulate();
    tinymemmgr_release_now();
    std::printf("blocks after shutdown: %" PRIu64 "\n", tinymemmgr_statistics().held_blocks);
}
