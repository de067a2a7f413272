#include "module.h"

#ifdef OWN_NEW
#include "own_new.h"
#endif

// Returns a block from malloc.
extern "C" void *new_and_delete() {
    void *volatile object = operator new(32);
    operator delete(object);
    return malloc(32);
}
