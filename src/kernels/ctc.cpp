// Connectionist temporal classification. A label sequence of length L has 2L + 1 states: its
// labels, with a blank before, between and after them.
#include <cmath>
#include <limits>

#include "kernels/operator.h"

namespace ortbridge::kernels {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

double log_sum(double a, double b, double c = kImpossible) {
  const double largest = std::max({a, b, c});
  if (largest == kImpossible) return a + b + c;
  return largest + std::log(std::exp(a - largest) + std::exp(b - largest) + std::exp(c - largest));
}

double load(const Tensor& tensor, int64_t at) {
  return tensor.dtype == DType::float32 ? tensor.as<float>()[at] : tensor.as<double>()[at];
}

void store(const Tensor& tensor, int64_t at, double value) {
  if (tensor.dtype == DType::float32) {
    tensor.as<float>()[at] = value;
  } else {
    tensor.as<double>()[at] = value;
  }
}

struct Sequence {
  int64_t item;
  int64_t frames;
  std::vector<int64_t> labels;  // One for each state.
};

// Inputs 0 to 3 of both kernels: log_probs [T, N, C], targets [N, S] or joined, and the N lengths
// of the inputs and of the targets.
class Alignments {
 public:
  Alignments(Context& context, int64_t blank) : scores(context.input(0)) {
    require(
        (scores.dtype == DType::float32 || scores.dtype == DType::float64) && scores.rank() == 3,
        "log_probs must be float32 or float64 with 3 dimensions");
    const int64_t batch = scores.shape[1], classes = scores.shape[2];
    const Tensor targets = context.dense(context.input(1, DType::int64));
    const Tensor frames = context.dense(context.input(2, DType::int64, 1));
    const Tensor lengths = context.dense(context.input(3, DType::int64, 1));
    const bool padded = targets.rank() == 2;
    require(frames.shape[0] == batch && lengths.shape[0] == batch &&
                (padded ? targets.shape[0] == batch : targets.rank() == 1),
            "the targets and both lengths must be for a batch of ", batch);
    require(blank >= 0 && blank < classes, "blank must be below ", classes, ", not ", blank);
    int64_t start = 0;
    for (int64_t item = 0; item < batch; ++item) {
      const int64_t length = lengths.as<int64_t>()[item], count = frames.as<int64_t>()[item];
      const int64_t room = padded ? targets.shape[1] : targets.shape[0] - start;
      require(length >= 0 && length <= room, "a target length must be at most ", room, ", not ",
              length);
      require(count >= 0 && count <= scores.shape[0], "an input length must be at most ",
              scores.shape[0], ", not ", count);
      sequences.push_back({item, count, std::vector<int64_t>(2 * length + 1, blank)});
      for (int64_t i = 0; i < length; ++i) {
        const int64_t label = targets.as<int64_t>()[start + i];
        require(label >= 0 && label < classes, "a target must be below ", classes, ", not ", label);
        sequences.back().labels[2 * i + 1] = label;
      }
      start += padded ? targets.shape[1] : length;
    }
    require(padded || start == targets.shape[0], "the target lengths must add up to ",
            targets.shape[0], ", not ", start);
  }

  double score(const Sequence& sequence, int64_t frame, int64_t label) const {
    const Dims& strides = scores.strides;
    return load(scores, frame * strides[0] + sequence.item * strides[1] + label * strides[2]);
  }

  // For each frame and state, the log-probability of all paths that reach it from the first frame
  // or, if `reversed`, from the last.
  std::vector<double> paths(const Sequence& sequence, bool reversed) const {
    const auto states = static_cast<int64_t>(sequence.labels.size());
    const int64_t step = reversed ? -1 : 1;
    std::vector<double> table(Dims{sequence.frames, states}.product());
    for (int64_t i = 0; i < sequence.frames; ++i) {
      const int64_t frame = reversed ? sequence.frames - 1 - i : i;
      for (int64_t j = 0; j < states; ++j) {
        const int64_t state = reversed ? states - 1 - j : j;
        const int64_t label = sequence.labels[state];
        double sum = j < 2 ? 0 : kImpossible;
        if (i > 0) {
          const double* before = &table[(frame - step) * states + state];
          const bool skips = j > 1 && sequence.labels[state - 2 * step] != label;
          sum = log_sum(*before, j > 0 ? before[-step] : kImpossible,
                        skips ? before[-2 * step] : kImpossible);
        }
        table[frame * states + state] = sum + score(sequence, frame, label);
      }
    }
    return table;
  }

  static double loss(const Sequence& sequence, const std::vector<double>& forward) {
    const bool empty = sequence.labels.size() == 1;
    if (forward.empty()) return empty ? 0 : -kImpossible;
    return -log_sum(forward.back(), empty ? kImpossible : forward.end()[-2]);
  }

  Tensor scores;
  std::vector<Sequence> sequences;
};

// Gives each item's loss and its table of paths.
class CtcLoss : public Kernel {
 public:
  explicit CtcLoss(const Attributes& attributes)
      : blank_(attributes.integer("blank").value_or(0)) {}

  void run(Context& context) const override {
    const Alignments all(context, blank_);
    const Tensor out = context.output(0, all.scores.dtype, {all.scores.shape[1]});
    int64_t widest = 1;
    for (const Sequence& s : all.sequences) widest = std::max<int64_t>(widest, s.labels.size());
    const Tensor table = context.output(1, out.dtype, {out.numel(), all.scores.shape[0], widest});
    context.parallel_for(out.numel(), [&](int64_t item, int) {
      const Sequence& sequence = all.sequences[item];
      const std::vector<double> forward = all.paths(sequence, false);
      const auto states = static_cast<int64_t>(sequence.labels.size());
      store(out, item, Alignments::loss(sequence, forward));
      for (int64_t i = 0; i < table.strides[0]; ++i) {
        const int64_t frame = i / widest, state = i % widest;
        const bool inside = frame < sequence.frames && state < states;
        store(table, item * table.strides[0] + i,
              inside ? forward[frame * states + state] : kImpossible);
      }
    });
  }

 private:
  int64_t blank_;
};

// The gradient of each item's loss, with eager's convention that log_probs came from a softmax.
class CtcLossGrad : public Kernel {
 public:
  explicit CtcLossGrad(const Attributes& attributes)
      : blank_(attributes.integer("blank").value_or(0)) {}

  void run(Context& context) const override {
    const Alignments all(context, blank_);
    const Tensor out = context.output(0, all.scores.dtype, all.scores.shape);
    context.parallel_for(out.shape[1],
                         [&](int64_t item, int) { differentiate(all, all.sequences[item], out); });
  }

 private:
  static void differentiate(const Alignments& all, const Sequence& sequence, const Tensor& out) {
    const std::vector<double> forward = all.paths(sequence, false);
    const std::vector<double> backward = all.paths(sequence, true);
    const double loss = Alignments::loss(sequence, forward);
    const auto states = static_cast<int64_t>(sequence.labels.size());
    for (int64_t frame = 0; frame < out.shape[0]; ++frame) {
      const bool inside = frame < sequence.frames;
      std::vector<double> through(out.shape[2], kImpossible);
      for (int64_t state = 0; inside && state < states; ++state) {
        double& sum = through[sequence.labels[state]];
        sum = log_sum(sum, forward[frame * states + state] + backward[frame * states + state]);
      }
      for (int64_t label = 0; label < out.shape[2]; ++label) {
        const double score = all.score(sequence, frame, label);
        store(out, frame * out.strides[0] + sequence.item * out.strides[1] + label,
              inside ? std::exp(score) - std::exp(through[label] + loss - score) : 0);
      }
    }
  }

  int64_t blank_;
};

const Register<CtcLoss> kCtcLoss("CtcLoss");
const Register<CtcLossGrad> kCtcLossGrad("CtcLossGrad");

}  // namespace
}  // namespace ortbridge::kernels
