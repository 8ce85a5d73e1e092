// What the collective operators need from whoever moves the data. Python fills it in.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ort_ops/core/library.h"

namespace ortbridge::collectives {

enum class Kind { all_reduce, all_gather, reduce_scatter, all_to_all, broadcast };

// The attributes of a node. Each kind reads those that apply to it.
struct Settings {
  Kind kind;
  std::string group;      // torch.distributed's name for it. Empty is the default group.
  std::string reduce_op;  // Such as "sum" or "max".
  int64_t root;           // A rank within the group.
};

struct Buffer {
  void* data;
  int64_t count;
};

// One collective over two dense, flat buffers.
struct Request {
  const Settings& settings;
  ONNXTensorElementDataType type;
  int cuda_device;  // Negative for the host.
  Buffer input;
  Buffer output;
  // all_gather: the input is this many rows, and each row of the output joins all ranks' rows.
  int64_t rows = 1;
  // all_to_all: how many elements go to each rank, and how many come from it.
  std::vector<int64_t> sent;
  std::vector<int64_t> received;
};

class Transport {
 public:
  virtual ~Transport() = default;
  // Throws if this process is in no such group.
  virtual int64_t group_size(const std::string& group) const = 0;
  // Returns once the output is written, or on a GPU, once that is in the order of the stream.
  virtual void exchange(const Request& request) const = 0;
};

// Only the first call has an effect.
ORTBRIDGE_EXPORT void set_transport(std::unique_ptr<Transport> transport);
const Transport& transport();

}  // namespace ortbridge::collectives
