// Preloaded into simulated hosts, so that shared memory is taken only as it is written. Shoal reserves most
// of a megabyte for each worker's rings and records, which for ten thousand is more than one machine can
// spare.
#include <sys/syscall.h>
#include <unistd.h>

extern "C" [[gnu::visibility("default")]] int fallocate(int fd, int mode, off_t offset, off_t size) {
  return mode == 0 ? 0 : static_cast<int>(::syscall(SYS_fallocate, fd, mode, offset, size));
}
