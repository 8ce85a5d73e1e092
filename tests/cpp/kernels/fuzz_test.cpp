// Whatever its inputs and attributes, a kernel must soon either throw or write all of its outputs.
//
// The search starts from the calls that the other tests made, which is why it runs after them. It
// keeps each case that draws a new message from the kernel. ORTBRIDGE_FUZZ_ROUNDS and
// ORTBRIDGE_FUZZ_SEED make it longer or different.
#include <gtest/gtest.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <set>

#include "fuzz_case.h"
#include "kernels/core/simd.h"

namespace ortbridge::testing {
namespace {

constexpr size_t kMostBytes = size_t{4} << 20;
constexpr int kMostSeconds = 5;

const FuzzCase* current = nullptr;

[[noreturn]] void report(const char* fault) {
  std::cerr << fault << " on " << name_of(kernels::simd_target()) << ": " << current->describe();
  _exit(1);
}

void report_signals() {
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGPROF}) {
    std::signal(number, [](int caught) {
      alarm(1);  // The heap may be too broken to describe the case.
      report(caught == SIGPROF ? "Endless work" : strsignal(caught));
    });
  }
}

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

// Two runs on memory that held different bytes must agree.
void check_initialized(const std::vector<Array>& first, const std::vector<Array>& second) {
  for (size_t i = 0; i < first.size(); ++i) {
    if (!first[i].is_dense() || first[i].data == nullptr) continue;
    const size_t bytes = first[i].numel() * size_of(first[i].dtype);
    if (std::memcmp(first[i].data, second[i].data, bytes) != 0) report("Uninitialized output");
  }
}

class Search {
 public:
  Search(const kernels::Operator& op, unsigned seed) : op_(op), mutator_(seed) {
    const auto [begin, end] = examples().equal_range(op.name);
    for (auto entry = begin; entry != end; ++entry) {
      accepted_.push_back(FuzzCase::from(entry->second));
      for (const auto& [name, attribute] : entry->second.attributes) {
        if (const auto* text = std::get_if<std::string>(&attribute)) mutator_.learn({}, *text);
      }
    }
  }

  void step() {
    const bool from_accepted = !accepted_.empty() && mutator_.below(4) != 0;
    const auto& pool = from_accepted ? accepted_ : refused_;
    const FuzzCase call = mutator_.mutate(pool[mutator_.below(pool.size())]);
    const MapAttributes attributes(call.attributes);
    const std::string message = run(call, attributes);
    mutator_.learn(attributes.asked(), message);
    if (message.empty()) {
      ++successes_;
      accepted_.push_back(call);
    } else if (messages_.insert(kind_of(message)).second) {
      refused_.push_back(call);
    }
  }

  int successes() const { return successes_; }

 private:
  // The kernel's message, which is empty if it took the call.
  std::string run(const FuzzCase& call, const MapAttributes& attributes) const {
    current = &call;
    const itimerval limit{.it_value = {.tv_sec = kMostSeconds}};
    setitimer(ITIMER_PROF, &limit, nullptr);
    try {
      const auto first =
          run_kernel(op_, attributes, call.build(), call.outputs, {kMostBytes, 0xFF});
      check_initialized(first,
                        run_kernel(op_, attributes, call.build(), call.outputs, {kMostBytes, 0}));
      return "";
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  // A message without the values that it quotes, but with the number of the input that it names.
  static std::string kind_of(const std::string& message) {
    std::string kind = message.substr(0, message.find('\''));
    const size_t start = std::min<size_t>(kind.starts_with("input ") ? 7 : 0, kind.size());
    kind.erase(std::remove_if(kind.begin() + static_cast<ptrdiff_t>(start), kind.end(),
                              [](unsigned char c) { return std::isalpha(c) == 0; }),
               kind.end());
    return kind;
  }

  const kernels::Operator& op_;
  Mutator mutator_;
  std::vector<FuzzCase> accepted_;
  std::vector<FuzzCase> refused_{FuzzCase{}};
  std::set<std::string> messages_;
  int successes_ = 0;
};

[[noreturn]] void fuzz(const kernels::Operator& op) {
  report_signals();
  Search search(op, setting("ORTBRIDGE_FUZZ_SEED", 0));
  const auto targets = kernels::supported_simd_targets();
  const int rounds = setting("ORTBRIDGE_FUZZ_ROUNDS", 2000);
  // A kernel with no example needs longer to find a call that it takes.
  for (int round = 0; round < rounds || (search.successes() < rounds / 10 && round < 50 * rounds);
       ++round) {
    kernels::set_simd_target(targets[round % targets.size()]);
    search.step();
  }
  if (search.successes() == 0 && !examples().empty()) {
    std::cerr << "No case got past the checks. Give the kernel a test with small inputs.\n";
    _exit(1);
  }
  _exit(0);
}

class Fuzz : public ::testing::TestWithParam<size_t> {};

TEST_P(Fuzz, ThrowsOrAnswers) {
  EXPECT_EXIT(fuzz(kernels::operators()[GetParam()]), ::testing::ExitedWithCode(0), "");
}

INSTANTIATE_TEST_SUITE_P(Kernel, Fuzz, ::testing::Range<size_t>(0, kernels::operators().size()),
                         [](const auto& test) { return kernels::operators()[test.param].name; });

}  // namespace
}  // namespace ortbridge::testing
