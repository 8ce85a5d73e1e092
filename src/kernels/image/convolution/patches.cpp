#include "kernels/image/convolution/patches.h"

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/convolution/patches.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/convolution/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

// Writes whole vectors. What follows in the buffer is written later.
HWY_INLINE float* append(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(from + i, count - i), to + i);
  return to + count;
}

}  // namespace

void gather_patches(const Patches& patches, Range points, Range channels, float* buffer) {
  const Image image = patches.image;
  const Phase& phase = patches.phase;
  const int64_t row_size = patches.row_size(channels.count);
  const float* data = image.data + channels.first;
  // Masked loads are slow. Up to here, whole vectors stay inside the image.
  const int64_t last_unmasked =
      image.pixels() * image.channels - image.offset(0, patches.highest) - image.channels - kLanes;
  Cursor point(phase.count, points.first);
  for (int64_t row = 0; row < points.count; ++row, point.advance()) {
    float* to = buffer + row * row_size;
    if (!image.contains(phase.input_at(point.at, patches.lowest)) ||
        !image.contains(phase.input_at(point.at, patches.highest))) {
      for (const Tap& tap : phase.taps) {
        const Axes at = phase.input_at(point.at, tap.offset);
        if (image.contains(at)) {
          append(data + image.offset(point.sample, at), channels.count, to);
        } else {
          for (int64_t i = 0; i < channels.count; i += kLanes) store(splat(0), to + i);
        }
        to += channels.count;
      }
      continue;
    }
    const int64_t base = image.offset(point.sample, phase.input_at(point.at));
    if (channels.count == image.channels && base <= last_unmasked) {
      for (const Patches::Run run : patches.runs) {
        const float* from = data + (base + run.offset);
        const int64_t count = run.taps * channels.count;
        for (int64_t i = 0; i < count; i += kLanes) store(load(from + i), to + i);
        to += count;
      }
      continue;
    }

    for (const Patches::Run run : patches.runs) {
      for (int64_t tap = 0; tap < run.taps; ++tap)
        to = append(data + (base + run.offset + tap * image.channels), channels.count, to);
    }
  }
}

void scale_rows(Matrix from, int64_t rows, int64_t columns, const float* scale, float* to,
                int64_t row_size) {
  for (int64_t row = 0; row < rows; ++row, to += row_size) {
    const float* x = from.from(row, 0).data;
    int64_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) store(hn::Mul(load(x + i), load(scale + i)), to + i);
    if (const int64_t left = columns - i; left > 0)
      store(hn::Mul(load(x + i, left), load(scale + i, left)), to + i);
  }
}

void finish_rows(ConvEpilogue epilogue, Image output, const Phase& phase, Range points,
                 Range channels, Matrix sums) {
  const int64_t step = phase.step[2] * output.channels;
  for (int64_t row = 0; row < points.count;) {
    const Cursor point(phase.count, points.first + row);
    int64_t pixel = output.offset(point.sample, phase.output_at(point.at)) + channels.first;
    const int64_t end = phase.step == Axes{1, 1, 1}
                            ? points.count
                            : std::min(points.count, row + phase.count[2] - point.at[2]);
    if (epilogue.program) {
      epilogue.program->run(pixel / output.channels, channels.first, end - row, channels.count,
                            rectangle_at(sums.from(row, 0).data, sums.row_stride), phase.step[2]);
      row = end;
    }
    for (; row < end; ++row, pixel += step) {
      const float* from = sums.from(row, 0).data;
      int64_t i = 0;
      for (; i + kLanes <= channels.count; i += kLanes)
        store(finish(epilogue, load(from + i), pixel + i, kLanes), output.data + pixel + i);
      if (const int64_t left = channels.count - i; left > 0)
        store(finish(epilogue, load(from + i, left), pixel + i, left), output.data + pixel + i,
              left);
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

Patches::Patches(const Image& image, const Phase& phase) : image(image), phase(phase) {
  if (phase.taps.empty()) return;
  lowest = highest = phase.taps[0].offset;
  for (const Tap& tap : phase.taps) {
    for (int a = 0; a < 3; ++a) {
      lowest[a] = std::min(lowest[a], tap.offset[a]);
      highest[a] = std::max(highest[a], tap.offset[a]);
    }
    const int64_t offset = image.offset(0, tap.offset);
    if (!runs.empty() && offset == runs.back().offset + runs.back().taps * image.channels) {
      ++runs.back().taps;
    } else {
      runs.push_back({offset, 1});
    }
  }
  in_place_ = lowest == Axes{} && highest == Axes{} && phase.count == image.size &&
              phase.input_step == Axes{1, 1, 1};
}

Matrix Patches::gather(Range points, Range channels, float* buffer) const {
  if (in_place_) return Matrix{image.data, image.channels}.from(points.first, channels.first);
  return copy(points, channels, buffer);
}

Matrix Patches::scaled(Range points, Range channels, const float* scale, float* buffer) const {
  const Matrix plain = gather(points, channels, buffer);
  const int64_t stride = row_size(channels.count), each = volume(phase.count);
  for (int64_t row = 0, rows = 0; row < points.count; row += rows) {
    const int64_t point = points.first + row;
    rows = std::min(points.count - row, each - point % each);
    ORTBRIDGE_DISPATCH(scale_rows)(plain.from(row, 0), rows, channels.count,
                                   scale + point / each * image.channels + channels.first,
                                   buffer + row * stride, stride);
  }
  return {buffer, stride};
}

Upcoming Patches::memory(Range points, Range channels) const {
  if (points.count <= 0 || image.channels == 0) return {};
  const auto pixel = [&](int64_t index, const Axes& offset) {
    const Cursor point(phase.count, index);
    return std::clamp<int64_t>(
        image.offset(point.sample, phase.input_at(point.at, offset)) / image.channels, 0,
        image.pixels());
  };
  const int64_t first = pixel(points.first, lowest);
  const int64_t count = pixel(points.end() - 1, highest) - first + 1;
  // Most of so many pixels would not be read.
  if (count > points.count * std::ssize(phase.taps)) return {};
  return {image.data + first * image.channels + channels.first, count, channels.count,
          image.channels};
}

Matrix Patches::copy(Range points, Range channels, float* buffer) const {
  ORTBRIDGE_DISPATCH(gather_patches)(*this, points, channels, buffer);
  return {buffer, row_size(channels.count)};
}

void finish_points(const ConvEpilogue& epilogue, const Image& output, const Phase& phase,
                   Range points, Range channels, const Matrix& sums) {
  ORTBRIDGE_DISPATCH(finish_rows)(epilogue, output, phase, points, channels, sums);
}

}  // namespace ortbridge::kernels
#endif
