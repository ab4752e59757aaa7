// Compiled code calls these in place of malloc and free. A freed block is kept for the next buffer
// of its size, so a loop in its steady state neither allocates nor faults pages in.
//
// Every block comes from malloc, so the caller can free a result. The symbols are weak because each
// object has them.
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_BLOCKS = 1024, HUGE_BLOCK = 4 << 20 };
// At most this much lies idle whenever the process grows, which bounds the pool's share of the peak.
static const size_t MOST_IDLE_BYTES = 256 << 20;

static struct { void *address; size_t size; } idle[MOST_BLOCKS]; // The oldest is first.
static size_t count, idle_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *take(size_t place) {
  void *address = idle[place].address;
  idle_bytes -= idle[place].size;
  count--;
  memmove(idle + place, idle + place + 1, (count - place) * sizeof *idle);
  return address;
}

static void *new_block(size_t size) {
  while (idle_bytes > MOST_IDLE_BYTES) free(take(0));
  char *address = malloc(size);
  if (address && size >= HUGE_BLOCK) {
    size_t before_page = -(uintptr_t)address % getpagesize();
    madvise(address + before_page, size - before_page, MADV_HUGEPAGE);
  }
  return address;
}

static int suits(size_t available, size_t size) {
  return available >= size && available - size <= size / 8 + 64;
}

__attribute__((weak)) void *mesh_allocate(size_t size) {
  pthread_mutex_lock(&lock);
  size_t place = count;
  while (place && !suits(idle[place - 1].size, size)) place--;
  void *address = place ? take(place - 1) : new_block(size);
  pthread_mutex_unlock(&lock);
  return address;
}

__attribute__((weak)) void mesh_release(void *address) {
  if (!address) return;
  pthread_mutex_lock(&lock);
  if (count == MOST_BLOCKS) free(take(0));
  idle[count].address = address;
  idle[count].size = malloc_usable_size(address);
  idle_bytes += idle[count++].size;
  pthread_mutex_unlock(&lock);
}
