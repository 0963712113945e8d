// Preloaded, this takes the place of torch's CPU allocator, so that tensors are counted and capped as on a GPU.
// A process keeps its peak in the file $TENSOR_PEAKS/PID, and exits once it needs more than $TENSOR_CAP bytes.

#include <cstdint>
#include <cstdlib>
#include <fcntl.h>
#include <malloc.h>
#include <mutex>
#include <new>
#include <string>
#include <unistd.h>

namespace {
std::mutex lock;
int64_t live, peak;

void count(int64_t bytes) {
  std::lock_guard<std::mutex> held(lock);
  if ((live += bytes) <= peak) return;
  peak = live;
  std::string path = std::string(getenv("TENSOR_PEAKS")) + "/" + std::to_string(getpid());
  int file = open(path.c_str(), O_WRONLY | O_CREAT, 0600);
  if (write(file, &peak, sizeof peak) < 0 || peak > atoll(getenv("TENSOR_CAP"))) _exit(1);
  close(file);
}
}  // namespace

namespace c10 {
void* alloc_cpu(size_t bytes) {
  void* data = nullptr;
  if (bytes && posix_memalign(&data, 64, bytes)) throw std::bad_alloc();
  count(malloc_usable_size(data));
  return data;
}

void free_cpu(void* data) {
  count(-static_cast<int64_t>(malloc_usable_size(data)));
  free(data);
}
}  // namespace c10
