// The Objective-C runtime on the pool.
#include <objc/NSObject.h>
#include <objc/runtime.h>

#include "check.h"

static _Atomic int live_count;

@interface Entity : NSObject {
  @public
    char state[100];
}
@end

@implementation Entity
- (instancetype)init {
    live_count++;
    return [super init];
}
- (void)dealloc {
    live_count--;
    [super dealloc];
}
@end

static void *fill_an_autorelease_pool(void *unused) {
    @autoreleasepool {
        for (int i = 0; i < 5000; i++) {
            Entity *entity = [[Entity new] autorelease];
            CHECK(is_pooled(entity) && malloc_size(entity) >= class_getInstanceSize([Entity class]));
            CHECK(is_filled(entity->state, 0, sizeof entity->state));
            memset(entity->state, 0xaa, sizeof entity->state);
            objc_setAssociatedObject(entity, &live_count, [[Entity new] autorelease], OBJC_ASSOCIATION_RETAIN);
        }
    }
    return unused;
}

static void objects_on_several_threads(void) {
    pthread_t threads[3];
    fill_an_autorelease_pool(NULL);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, fill_an_autorelease_pool, NULL) == 0);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(live_count == 0);
}

// The runtime asks `malloc_size` whether a class's parts are heap blocks that it must free.
static void classes_made_at_run_time(void) {
    for (int i = 0; i < 200; i++) {
        char name[32];
        snprintf(name, sizeof name, "Scripted%d", i);
        Class scripted = objc_allocateClassPair([Entity class], name, 0);
        CHECK(class_addIvar(scripted, "health", sizeof(int), 2, "i"));
        objc_registerClassPair(scripted);
        id entity = [scripted new];
        CHECK(is_pooled(entity));
        [entity release];
        objc_disposeClassPair(scripted);
    }
    CHECK(live_count == 0);
}

static void exceptions(void) {
    @try {
        @throw [Entity new];
    } @catch (Entity *entity) {
        CHECK(is_pooled(entity));
        [entity release];
    }
    CHECK(live_count == 0);
}

SCENARIOS(SCENARIO(objects_on_several_threads), SCENARIO(classes_made_at_run_time),
          SCENARIO(exceptions))
