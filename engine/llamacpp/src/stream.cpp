// A FILE whose bytes come from a callback. llama.cpp loads a span from it, so no copy is written to disk.

#include <cstdint>
#include <cstdio>

namespace {

// Fills up to `size` bytes from `offset` on, and returns how many.
using Fill = int64_t (*)(char* target, int64_t offset, int64_t size);

struct Stream {
  Fill fill;
  int64_t size;
  char* buffer;
  int64_t offset = 0;
};

template <typename Result, typename Size>
Result read_stream(void* cookie, char* target, Size size) {
  auto& stream = *static_cast<Stream*>(cookie);
  const int64_t count = stream.offset < stream.size ? stream.fill(target, stream.offset, size) : 0;
  stream.offset += count;
  return static_cast<Result>(count);
}

int64_t seek_stream(void* cookie, int64_t offset, int whence) {
  auto& stream = *static_cast<Stream*>(cookie);
  return stream.offset = offset + (whence == SEEK_END ? stream.size : whence == SEEK_CUR ? stream.offset : 0);
}

int close_stream(void* cookie) {
  auto* stream = static_cast<Stream*>(cookie);
  delete[] stream->buffer;
  delete stream;
  return 0;
}

}  // namespace

extern "C" {

FILE* stream_open(Fill fill, int64_t size, size_t chunk) {
  auto* stream = new Stream{fill, size, new char[chunk]};
#ifdef __APPLE__
  FILE* file = funopen(stream, read_stream<int, int>, nullptr, seek_stream, close_stream);
#else
  const auto seek = [](void* cookie, off_t* offset, int whence) {
    *offset = seek_stream(cookie, *offset, whence);
    return 0;
  };
  FILE* file = fopencookie(stream, "r", {read_stream<ssize_t, size_t>, nullptr, seek, close_stream});
#endif
  setvbuf(file, stream->buffer, _IOFBF, chunk);
  return file;
}

void stream_close(FILE* file) { fclose(file); }
}
