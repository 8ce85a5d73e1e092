// Stands in for CUDA's driver and NVRTC. It builds each kernel with the host's compiler, after
// host_kernel.h, and runs it on the calling thread. stand_in.py builds and loads it.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>

extern "C" {
// Tests read and set these.
long launches = 0;
// With 0, a launch is only counted.
int computes = 1;
// Where each kernel's text and library go. It holds host_kernel.h.
char folder[4096];
// What NVRTC was last asked for, parted by spaces.
char options[4096];
// Stands in for PyTorch's flash and cuDNN attention. It gets the three operands and the mask, the
// four settings, and the place of each result.
int (*attention)(void** tensors, const double* settings, void** results);
}

namespace {

constexpr int kAssertionFailed = 710, kNotBuilt = 200;

using Entry = const char* (*)(unsigned blocks, unsigned threads, void** parameters);
struct Kernel {
  std::string source, name;
  Entry entry = nullptr;
};

std::mutex mutex;
std::string failure;

// Several processes may share the folder.
std::string written(const std::string& source) {
  std::string stem = std::string(folder) + "/" + std::to_string(std::hash<std::string>()(source));
  const std::string own = stem + "." + std::to_string(getpid());
  std::ofstream(own) << source;
  std::filesystem::rename(own, stem + ".cu");
  return stem;
}

Entry build(const Kernel& kernel) {
  const std::string stem = written(kernel.source), own = stem + "." + std::to_string(getpid());
  if (!std::filesystem::exists(stem + ".so")) {
    const bool meets = kernel.source.find("combine<T") != std::string::npos;
    const std::string command =
        "c++ -std=c++17 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off "
        "-fsanitize=alignment -fsanitize-undefined-trap-on-error -DTHREADS_MEET=" +
        std::to_string(meets) + " -DKERNEL=" + kernel.name + " -DSOURCE='\"" + stem +
        ".cu\"' -x c++ '" + folder + "/host_kernel.h' -o '" + own + "'";
    if (std::system(command.c_str()) != 0) return nullptr;  // NOLINT(bugprone-command-processor)
    std::filesystem::rename(own, stem + ".so");
  }
  return reinterpret_cast<Entry>(dlsym(dlopen((stem + ".so").c_str(), RTLD_NOW), "run_on_host"));
}

const std::string& text_of(void* program) { return *static_cast<std::string*>(program); }

}  // namespace

extern "C" {

int aoti_torch_cuda__scaled_dot_product_cudnn_attention(void* q, void* k, void* v, void** mask, int,
                                                        double dropout, int causal, int debugs,
                                                        const double* scale, void* r0, void* r1,
                                                        void* r2, void* r3, void* r4, void* r5,
                                                        void* r6, void* r7, void* r8) {
  void* tensors[] = {q, k, v, mask != nullptr ? *mask : nullptr};
  const double settings[] = {dropout, double(causal), double(debugs),
                             scale != nullptr ? *scale : 0};
  void* results[] = {r0, r1, r2, r3, r4, r5, r6, r7, r8};
  return attention(tensors, settings, results);
}

int aoti_torch_cuda__scaled_dot_product_flash_attention(void* q, void* k, void* v, double dropout,
                                                        int causal, int debugs, const double* scale,
                                                        void* r0, void* r1, void* r2, void* r3,
                                                        void* r4, void* r5, void* r6, void* r7,
                                                        void* r8) {
  return aoti_torch_cuda__scaled_dot_product_cudnn_attention(
      q, k, v, nullptr, 1, dropout, causal, debugs, scale, r0, r1, r2, r3, r4, r5, r6, r7, r8);
}

int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* targets) { return *targets = 90, 0; }

int nvrtcCreateProgram(void** program, const char* source, const char*, int, void*, void*) {
  return *program = new std::string(source), 0;
}

int nvrtcDestroyProgram(void** program) { return delete static_cast<std::string*>(*program), 0; }

int nvrtcCompileProgram(void*, int count, const char* const* given) {
  const std::scoped_lock lock(mutex);
  std::string all;
  for (int i = 0; i < count; ++i) all += std::string(given[i]) + " ";
  options[all.copy(options, sizeof(options) - 1)] = '\0';
  return 0;
}

int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = text_of(program).size(), 0; }
int nvrtcGetCUBIN(void* program, char* to) { return text_of(program).copy(to, SIZE_MAX), 0; }

int cuGetErrorString(int status, const char** text) {
  return *text = status == kAssertionFailed ? failure.c_str() : "the kernel does not build", 0;
}

int cuDeviceGet(int* device, int) { return *device = 0, 0; }

// An H100's multiprocessors and capability.
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 16 ? 132 : attribute == 75 ? 9 : 0, 0;
}

int cuModuleLoadData(void** module, const char* source) { return *module = new Kernel{source}, 0; }

int cuModuleGetFunction(void** function, Kernel* module, const char* name) {
  return module->name = name, *function = module, 0;
}

int cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void*, void** parameters, void**) {
  const std::scoped_lock lock(mutex);
  ++launches;
  if (computes == 0) return written(kernel->source), 0;
  if (kernel->entry == nullptr) kernel->entry = build(*kernel);
  if (kernel->entry == nullptr) return kNotBuilt;
  const char* message = kernel->entry(blocks, threads, parameters);
  if (message != nullptr) failure = std::string("device-side assert triggered: ") + message;
  return message != nullptr ? kAssertionFailed : 0;
}
}
