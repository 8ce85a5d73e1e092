// MaxPool2d(x) -> (y, indices) and MaxPool2dGrad(dy, indices) -> dx, on [batch, height, width,
// channels]. The numbers are the result's height and width. A thread takes a vector of channels.
#include "ort_ops/cuda/codegen/source.h"
#include "ort_ops/cuda/driver.h"
#include "ort_ops/cuda/launcher.h"

namespace ortbridge::cuda {
namespace {

constexpr int kThreads = 256;

// The kernel declares the same. `height` and `width` are those of what it writes.
struct Job {
  const void* from;
  void* to;
  void* indices;
  int64_t count, channels, height, width, from_height, from_width;
};

constexpr const char* kSource = R"(
struct Job {
  const T* from; T* to; int64* indices;
  int64 count, channels, height, width, from_height, from_width;
};
extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Job job) {
  const Index own = Index(blockIdx.x) * THREADS + threadIdx.x, vectors = job.channels / V;
  if (own >= job.count) return;
  const Index pixel = own / vectors, line = pixel / Index(job.width);
  const int x = pixel % Index(job.width), y = line % Index(job.height);
  const int height = job.from_height, width = job.from_width;
  const int64 image = int64(line / Index(job.height)) * height * width, channel = own % vectors * V;
  float found[V];
  Pack<int64, V> places;
  bool is_first = true;
  UPTO(l, V) found[l] = GRADIENT ? 0 : limit<float, false>();
  UPTO(i, KERNEL_Y) UPTO(j, KERNEL_X) {
    // The pixel that this tap reads, or for the gradient, the window whose tap reads this pixel.
    int row = GRADIENT ? y + PAD_Y - i * DILATION_Y : y * STRIDE_Y - PAD_Y + i * DILATION_Y;
    int column = GRADIENT ? x + PAD_X - j * DILATION_X : x * STRIDE_X - PAD_X + j * DILATION_X;
    if (row < 0 || column < 0 || (GRADIENT && (row % STRIDE_Y || column % STRIDE_X))) continue;
    if (GRADIENT) row /= STRIDE_Y, column /= STRIDE_X;
    if (row >= height || column >= width) continue;
    const int64 place = int64(row) * width + column, at = (image + place) * job.channels + channel;
    T given[V];
    load(given, job.from + at);
    if (GRADIENT) load(places.at, job.indices + at);
    UPTO(l, V) {
      const float value = cast<float>(given[l]);
      if (GRADIENT) {
        if (places.at[l] == y * job.width + x) found[l] += value;
      } else if (is_first || value > found[l] || value != value) {
        found[l] = value, places.at[l] = place;
      }
    }
    is_first = false;
  }
  Pack<T, V> pack;
  UPTO(l, V) pack.at[l] = cast<T>(found[l]);
  store(job.to + int64(own) * V, pack);
  if (GRADIENT) return;
  if (is_first) UPTO(l, V) places.at[l] = 0;
  store(job.indices + int64(own) * V, places);
}
)";

template <bool kGradient>
class MaxPool : public Kernel {
 public:
  explicit MaxPool(const AttributeReader& attributes)
      : sizes_vary_(Launcher::sizes_vary(attributes)) {
    using Part = std::pair<IntegersName, const char*>;
    for (const auto& [attribute, name] : {Part{IntegersName("kernel_shape"), "KERNEL"},
                                          {IntegersName("strides"), "STRIDE"},
                                          {IntegersName("pads"), "PAD"},
                                          {IntegersName("dilations"), "DILATION"}}) {
      const std::vector<int64_t> values = attributes.integers(attribute).value();
      window_ += constant(name + std::string("_Y"), values[0]) +
                 constant(name + std::string("_X"), values[1]);
    }
  }

  void run(Context& context) const override {
    const Tensor from = packed(context, context.inputs()[0]);
    const Dims shape{from.shape[0], context.numbers()[0], context.numbers()[1], from.shape[3]};
    const Tensor to = context.output(0, from.dtype, shape);
    const Tensor indices =
        kGradient ? packed(context, context.inputs()[1]) : context.output(1, DType::int64, shape);
    int lanes = 8;
    while (shape[3] % lanes != 0) lanes /= 2;
    Job job{from.data, to.data,  indices.data,  to.numel() / lanes, shape[3],
            shape[1],  shape[2], from.shape[1], from.shape[2]};

    const std::string name = kGradient ? "ortbridge_max_pool_gradient" : "ortbridge_max_pool";
    const std::string heading = "#define NAME " + name + "\ntypedef " + type_name(from.dtype) +
                                " T; typedef " + (job.count > INT32_MAX ? "uint64" : "unsigned") +
                                " Index;" + constant("V", lanes) + constant("THREADS", kThreads) +
                                constant("GRADIENT", kGradient) + window_;
    void* parameters[] = {&job};
    Function(context.card(), name, heading + kSource)
        .launch((job.count + kThreads - 1) / kThreads, kThreads, context.run().stream, parameters);
  }

 private:
  static std::string constant(const std::string& name, int64_t value) {
    return " constexpr int " + name + " = " + std::to_string(value) + ";";
  }

  Tensor packed(Context& context, const Operand& given) const {
    if (given.is_dense() && given.is_aligned() && !given.first_position) return given;
    const Tensor dense = context.scratch(given.dtype, given.shape);
    copy(context, given, dense, sizes_vary_);
    return dense;
  }

  std::string window_;
  bool sizes_vary_;
};

const Register<MaxPool<false>> kMaxPool("MaxPool2d");
const Register<MaxPool<true>> kMaxPoolGrad("MaxPool2dGrad");

}  // namespace
}  // namespace ortbridge::cuda
