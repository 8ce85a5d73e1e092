// A value that changes along the walk is an array [U][V] of a thread's vectors and their lanes. One
// that does not is an array [R] of its lanes along the kept axes. The compiler keeps both in
// registers. A thread beyond the edge reads the last element again and writes nothing, so that no
// load stands behind a branch.
#include "ort_ops/cuda/codegen/source.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "kernels/core/operator.h"
#include "schema/cuda_nodes.h"
#include "schema/primitives.h"
#include "schema/random.h"

namespace ortbridge::cuda {
namespace {

using Term = KernelSpec::Term;
using Kind = KernelSpec::Output::Kind;

template <class... Parts>
std::string cat(const Parts&... parts) {
  return (kernels::detail::text(parts) + ...);
}

std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const unsigned char c : text) result += cat("\\", c >> 6, c >> 3 & 7, c & 7);
  return result + '"';
}

std::string constant(const Term& term) {
  const std::string number =
      is_float(term.dtype)
          ? cat("__longlong_as_double(",
                std::bit_cast<uint64_t>(std::strtod(term.literal.c_str(), nullptr)), "ull)")
          : cat("int64(", static_cast<uint64_t>(std::stoll(term.literal)), "ull)");
  return cat("cast<", type_name(term.dtype), ">(", number, ")");
}

class Writer {
 public:
  Writer(const KernelSpec& program, const Tiling& tiling, std::span<const Operand> operands,
         Role role, bool sizes_vary)
      : program_(program),
        terms_(program.terms),
        tiling_(tiling),
        operands_(operands),
        role_(role),
        sizes_vary_(sizes_vary) {
    for (const Term& term : terms_) {
      const bool reads = term.input >= 0 && tiling.accesses[term.input].varies;
      const auto varies = [&](int operand) { return varies_[operand]; };
      varies_.push_back(reads || (!term.reduces() && std::ranges::any_of(term.operands, varies)));
    }
    int operand = program.input_count;
    for (const KernelSpec::Output& output : program.outputs) {
      for (const int term : output.terms) stores_.push_back({output.kind, term, operand++});
    }
  }

  KernelSource write() {
    begin();
    for (int stage = 0; stage <= program_.stages; ++stage) {
      walk(stage);
      if (role_ == Role::split) break;
    }
    if (role_ != Role::split) store_totals();
    if (program_.has_partials()) store_partials();
    const std::string name = this->name();
    return {name, cat(heading(name), body_, "}\n"), numbers_};
  }

 private:
  struct Store {
    Kind kind;
    int term, operand;
  };

  template <class... Parts>
  void line(const Parts&... parts) {
    body_ += cat("  ", parts..., "\n");
  }

  std::string number(int64_t value) {
    if (!sizes_vary_) return cat("Index(", value, ")");
    numbers_.push_back(value);
    return cat("Index(n", numbers_.size() - 1, ")");
  }

  std::string times(const std::string& index, int64_t stride) {
    return stride == 0   ? ""
           : stride == 1 ? " + " + index
                         : cat(" + ", index, " * ", number(stride));
  }

  // It shows in profiles.
  std::string name() const {
    std::set<std::string> seen{"input", "constant", "cast", "add", "sub", "mul", "where"};
    std::string name = role_ == Role::finish ? "ortbridge_finish"
                       : !program_.reduces() ? "ortbridge_elements"
                       : tiling_.lanes_kept  ? "ortbridge_columns"
                                             : "ortbridge_rows";
    for (const Term& term : terms_) {
      if (seen.insert(term.op).second) name += "_" + term.op;
    }
    return name;
  }

  std::string heading(const std::string& name) const {
    // These have just enough blocks to fill the GPU, so a few registers more would double the time.
    const bool is_one_wave = role_ == Role::split || program_.has_partials();
    const int threads = tiling_.threads();
    std::string text = cat("extern \"C\" __global__ void __launch_bounds__(", threads,
                           is_one_wave ? cat(", ", kThreadsEach / threads) : "", ") ", name, "(");
    for (int i = 0; i < operands_.size(); ++i) {
      text += operands_[i].first_position
                  ? cat("int64 p", i, ", ")
                  : cat(i < program_.input_count ? "const " : "", type_name(operands_[i].dtype),
                        "* __restrict__ p", i, ", ");
    }
    text += "char* __restrict__ states";
    for (size_t i = 0; i < numbers_.size(); ++i) text += cat(", int64 n", i);
    return text + ") {\n";
  }

  // Splits `index` into coordinates, and gives what each operand's offset gains by them.
  std::vector<std::string> offsets(const std::vector<Tiling::Axis>& axes,
                                   const std::string& index) {
    std::vector<std::string> sums(operands_.size());
    std::string rest = index;
    for (size_t d = axes.size(); d-- > 0;) {
      const std::string coordinate = d > 0 ? cat(index, "_", d) : rest;
      if (d > 0) {
        const std::string size = number(std::max<int64_t>(axes[d].size, 1));
        line("const Index ", coordinate, " = ", rest, " % ", size, ", ", coordinate,
             "_rest = ", rest, " / ", size, ";");
        rest = coordinate + "_rest";
      }
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += times(coordinate, axes[d].strides[i]);
    }
    return sums;
  }

  void begin() {
    line("typedef ", tiling_.wide ? "uint64" : "unsigned", " Index;");
    line("constexpr int U = ", tiling_.unroll, ", V = ", tiling_.lanes,
         ", R = ", tiling_.lanes_kept ? "V" : "1", ", K = ", tiling_.kept_threads,
         ", T = ", tiling_.walking_threads, ";");
    if (program_.reduces()) line("__shared__ int64 room[K * T * ", kAccumulatorBytes / 8, "];");
    line("const Index rows = ", number(tiling_.kept_count()),
         ", length = ", number(tiling_.walk_length()), ", splits = ", number(tiling_.splits), ";");
    line("const Index blocks = ", program_.reduces() ? number(tiling_.kept_blocks) : "1", ";");
    line("const Index t = threadIdx.x ", tiling_.lanes_kept ? "/ K" : "% T",
         ", split = blockIdx.x / blocks;");
    line("const Index own = Index(blockIdx.x % blocks) * K + threadIdx.x ",
         tiling_.lanes_kept ? "% K;" : "/ T;");
    if (program_.has_partials()) {
      for (const Store& store : stores_) {
        if (store.kind == Kind::partial)
          line(type_of(store.term), " s", store.operand, "[U][V] = {};");
      }
      line("for (Index turn = 0; turn < rows; turn += ", kPartialRows, ") {");
    }
    line("const Index row = own", program_.has_partials() ? " + turn;" : ";");
    line("const Index k = row < rows ? row : rows - 1;");
    const std::vector<std::string> sums = offsets(tiling_.kept, "k");
    for (size_t i = 0; i < sums.size(); ++i) line("const Index b", i, " = 0", sums[i], ";");
  }

  std::string type_of(int term) const { return type_name(terms_[term].dtype); }

  std::string value(int term) const { return cat("v", term, varies_[term] ? "[u][l]" : "[l % R]"); }

  // The state that a reduction is read from: its type, and the term that it takes.
  using State = std::pair<std::string, int>;

  State state_of(const Term& term) const {
    static const std::map<std::string, std::pair<const char*, const char*>> kTypes{
        {"sum", {"Sum", ""}},
        {"prod", {"Product", ""}},
        {"amax", {"Extreme", ", true"}},
        {"amin", {"Extreme", ", false"}},
        {"argmax", {"Search", ", true"}},
        {"argmin", {"Search", ", false"}},
        {"mean", {"Moments", ""}},
        {"deviations", {"Moments", ""}}};
    const auto& [type, more] = kTypes.at(term.op);
    return {cat(type, "<", type_of(term.operands[0]), more, ">"), term.operands[0]};
  }

  std::string address(int operand, bool in_walk) {
    return cat(in_walk ? "o" : "b", operand, in_walk ? "[u]" : "");
  }

  std::string element(int operand, bool in_walk) {
    const char* lane =
        in_walk && tiling_.last_lanes != 0 ? "Index(l < live[u] ? l : 0)" : "Index(l)";
    return address(operand, in_walk) + times(lane, tiling_.accesses[operand].lane_stride);
  }

  std::string expression(const Term& term, bool in_walk) {
    if (term.op == "constant") return constant(term);
    if (term.input >= 0) {
      std::string offset = element(term.input, in_walk);
      if (term.op == "gather") offset = cat("int64(", offset, ") + ", value(term.operands[0]));
      const std::optional<int64_t> first = operands_[term.input].first_position;
      if (!first) return cat("p", term.input, "[", offset, "]");
      return cat(*first != 0 ? cat("p", term.input, " + ") : "", "int64(", offset, ")");
    }
    if (term.reduces()) {
      const char* field = term.op == "mean"            ? "mean()"
                          : term.op == "deviations"    ? "squares"
                          : term.op.starts_with("arg") ? "place"
                                                       : "value";
      return cat("a", states_.at(state_of(term)), "[l].", field);
    }
    std::string arguments;
    for (const int operand : term.operands) {
      arguments += (arguments.empty() ? "" : ", ") + value(operand);
    }
    if (term.op == "require") {
      return cat(arguments, " || (fail(", quoted(program_.message), "), false)");
    }
    const std::string type = type_name(term.dtype);
    return term.op == "cast" ? cat("cast<", type, ">(", arguments, ")")
                             : cat(type, "(op::", term.op, "(", arguments, "))");
  }

  // Defines the term, after those that it needs: all, or only those that do not vary.
  void define(int index, bool in_walk) {
    if (defined_.contains(index)) return;
    const Term& term = terms_[index];
    if (!term.reduces()) {
      for (const int operand : term.operands) define(operand, in_walk);
    }
    const bool varies = varies_[index];
    if (varies && !in_walk) return;
    defined_.insert(index);
    line(type_of(index), " v", index, varies ? "[U][V];" : "[R];");
    if (term.op == "input" && tiling_.accesses[term.input].packed &&
        (varies || tiling_.lanes_kept)) {
      line(varies ? "UPTO(u, U) " : "", "load(v", index, varies ? "[u]" : "", ", p", term.input,
           " + ", address(term.input, varies), ");");
      if (varies && tiling_.last_lanes != 0) {
        line("UPTO(u, U) if (live[u] < V) UPTO(l, V) if (l >= live[u]) ", value(index), " = v",
             index, "[u][0];");
      }
    } else {
      line(varies ? "UPTO(u, U) UPTO(l, V) " : "UPTO(l, R) ", value(index), " = ",
           expression(term, varies), ";");
    }
  }

  void write(const Store& store, bool in_walk) {
    const bool packed = tiling_.accesses[store.operand].packed && (in_walk || tiling_.lanes_kept);
    if (packed) {
      line(in_walk ? "UPTO(u, U) if (live[u] == V) " : "if (t == 0 && row < rows) ", "{ Pack<",
           type_of(store.term), ", V> pack; UPTO(l, V) pack.at[l] = ", value(store.term),
           "; store(p", store.operand, " + ", address(store.operand, in_walk), ", pack); }");
      if (!in_walk || tiling_.last_lanes == 0) return;
    }
    line(!in_walk ? "if (t == 0 && row < rows) UPTO(l, R) "
         : packed ? "UPTO(u, U) if (live[u] < V) UPTO(l, V) if (l < live[u]) "
                  : each_element(),
         "p", store.operand, "[", element(store.operand, in_walk), "] = ", value(store.term), ";");
  }

  const char* each_element() const {
    return tiling_.last_lanes != 0 ? "UPTO(u, U) UPTO(l, V) if (l < live[u]) "
                                   : "UPTO(u, U) if (live[u] != 0) UPTO(l, V) ";
  }

  // `live` is how many lanes of each vector hold an element.
  void place_threads() {
    line("int live[U]; Index at[U];");
    for (size_t i = 0; i < operands_.size(); ++i) line("Index o", i, "[U];");
    line("UPTO(u, U) {");
    line("const Index wanted = first + u * T + t, r = wanted < length ? wanted : length - 1;");
    line("live[u] = wanted < length && row < rows ? V : 0; at[u] = r;");
    const std::vector<std::string> sums = offsets(tiling_.walked, "r");
    for (size_t i = 0; i < sums.size(); ++i) line("o", i, "[u] = b", i, sums[i], ";");
    if (tiling_.last_lanes != 0) {
      const std::string along =
          tiling_.walked.size() > 1 ? cat("r_", tiling_.walked.size() - 1) : "r";
      line("if (live[u] != 0 && ", along, " == ", number(tiling_.walked.back().size - 1),
           ") live[u] = ", number(tiling_.last_lanes), ";");
    }
    line("}");
  }

  std::string stored_state(const State& state, const std::string& split) {
    const char* row_count = role_ == Role::split ? "rows * R" : "rows";
    const int64_t splits = role_ == Role::split ? tiling_.splits : tiling_.walk_length();
    return cat("reinterpret_cast<", state.first, "*>(states + ",
               states_.at(state) * kAccumulatorBytes, " * ", number(splits), " * ", row_count, ")[",
               split, " * ", row_count, " + k * R + l]");
  }

  // Writes the results of this stage, and takes the elements of the next one's reductions.
  void walk(int stage) {
    std::vector<State> states;
    std::vector<Store> stores;
    std::vector<int> needed;
    for (int i = 0; i < terms_.size(); ++i) {
      if (terms_[i].op == "require") needed.push_back(i);
      if (!terms_[i].reduces() || terms_[i].stage != stage + 1) continue;
      const State state = state_of(terms_[i]);
      if (!states_.emplace(state, states_.size()).second) continue;
      line(state.first, " a", states_.at(state), "[R];");
      states.push_back(state);
      needed.push_back(state.second);
    }
    if (role_ == Role::finish) {
      for (const State& state : states) {
        line("for (Index i = t; i < length; i += T) UPTO(l, R) a", states_.at(state), "[l].merge(",
             stored_state(state, "i"), ");");
      }
      return combine(states);
    }
    for (const Store& store : stores_) {
      if (store.kind == Kind::total || terms_[store.term].stage != stage) continue;
      stores.push_back(store);
      needed.push_back(store.term);
    }
    if (needed.empty()) return;

    for (const int term : needed) define(term, false);
    const std::set<int> outside = defined_;
    if (tiling_.loops()) {
      line("for (Index first = split * T * U; first < length; first += splits * T * U) {");
      place_threads();
    } else if (!std::exchange(placed_, true)) {
      line("const Index first = split * T * U;");
      place_threads();
    }
    for (const int term : needed) define(term, true);
    for (const State& state : states) {
      line(each_element(), "a", states_.at(state), "[l % R].add(", value(state.second),
           tiling_.lanes_kept ? ", at[u]);" : ", int64(at[u]) * V + l);");
    }
    for (const Store& store : stores) {
      if (store.kind == Kind::whole) {
        write(store, true);
      } else {
        line(each_element(), "s", store.operand, "[u][l] += ", value(store.term), ";");
      }
    }
    if (tiling_.loops()) {
      line("}");
      defined_ = outside;
    }
    combine(states);
  }

  void combine(const std::vector<State>& states) {
    for (const State& state : states) {
      const std::string name = cat("a", states_.at(state), "[l]");
      line("UPTO(l, R) combine<T, ", tiling_.lanes_kept ? "K" : "1", ">(", name, ", room);");
      if (role_ != Role::split) continue;
      line("if (t == 0 && row < rows) UPTO(l, R) ", stored_state(state, "split"), " = ", name, ";");
    }
  }

  void store_totals() {
    for (const Store& store : stores_) {
      if (store.kind != Kind::total) continue;
      kernels::require(!varies_[store.term], "a total changes along the reduced axes");
      define(store.term, false);
      write(store, false);
    }
  }

  void store_partials() {
    kernels::require(!tiling_.loops() && !tiling_.lanes_kept, "rows to sum do not fit a block");
    line("}");
    for (const Store& store : stores_) {
      if (store.kind != Kind::partial) continue;
      line("UPTO(u, U) if (u * T + t < length) { Pack<", type_of(store.term),
           ", V> pack; UPTO(l, V) pack.at[l] = s", store.operand, "[u][l]; store(p", store.operand,
           " + (own * length + u * T + t) * V, pack); }");
    }
  }

  const KernelSpec& program_;
  const std::vector<Term>& terms_;
  const Tiling& tiling_;
  std::span<const Operand> operands_;
  Role role_;
  bool sizes_vary_;
  // By term: whether it changes along the walk.
  std::vector<bool> varies_;
  std::vector<Store> stores_;
  std::map<State, int64_t> states_;
  std::set<int> defined_;
  bool placed_ = false;
  std::string body_;
  std::vector<int64_t> numbers_;
};

}  // namespace

std::string type_name(DType dtype) {
  return dtype == DType::boolean ? "boolean" : std::string(name_of(dtype));
}

const std::string& prelude() {
#define ORTBRIDGE_LIBRARY(name, operands) " X" #operands "(" #name ")"
#define ORTBRIDGE_FORMULA(name, operands, formula) " X" #operands "(" #name ", " #formula ")"
  // clang-format off
  constexpr const char* kLists =
      "#define LIBRARY_FUNCTIONS(X1, X2)" ORTBRIDGE_LIBRARY_PRIMITIVES(ORTBRIDGE_LIBRARY) "\n"
      "#define FORMULAS(X1, X2)" ORTBRIDGE_FORMULA_PRIMITIVES(ORTBRIDGE_FORMULA) "\n";
  // clang-format on
  static const std::string text =
      cat(kLists, "constexpr unsigned kIndexStep = ", random::kIndexStep,
          ", kFirstMultiplier = ", random::kFirstMultiplier,
          ", kSecondMultiplier = ", random::kSecondMultiplier, ";\n",
#include "cuda_prelude.inc"
      );
  return text;
}

KernelSource write_kernel(const KernelSpec& program, const Tiling& tiling,
                          std::span<const Operand> operands, Role role, bool sizes_vary) {
  return Writer(program, tiling, operands, role, sizes_vary).write();
}

}  // namespace ortbridge::cuda
