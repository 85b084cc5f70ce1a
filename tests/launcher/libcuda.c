/* A stand-in for the CUDA driver. Like the real one, it cannot be used in a fork of a process that has started it. */
#include <fcntl.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3 };

static pid_t owner;

int cuInit(unsigned flags) {
  if (!owner) {
    open("/dev/zero", O_RDWR); /* its device */
    owner = getpid();
  }
  return owner == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGetCount(int *count) {
  *count = 1;
  return owner == getpid() ? SUCCESS : NOT_INITIALIZED;
}
