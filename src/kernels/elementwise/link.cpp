// Translates a program into a chain, if all its steps have links.
#include <algorithm>
#include <optional>

#include "kernels/elementwise/program.h"

namespace ortbridge::kernels::pointwise {
namespace {

using Code = Chain::Code;
using Link = Chain::Link;
using Place = decltype(Link::place);

std::optional<Code> code_of(Primitive primitive) {
#define ORTBRIDGE_SAME(name) std::pair(Primitive::name, Code::name)
  constexpr std::pair<Primitive, Code> kCodes[] = {ORTBRIDGE_SAME(add),
                                                   ORTBRIDGE_SAME(sub),
                                                   ORTBRIDGE_SAME(mul),
                                                   ORTBRIDGE_SAME(div),
                                                   ORTBRIDGE_SAME(max),
                                                   ORTBRIDGE_SAME(min),
                                                   ORTBRIDGE_SAME(neg),
                                                   ORTBRIDGE_SAME(lt),
                                                   ORTBRIDGE_SAME(le),
                                                   ORTBRIDGE_SAME(bit_and),
                                                   ORTBRIDGE_SAME(bit_or),
                                                   ORTBRIDGE_SAME(where),
                                                   ORTBRIDGE_SAME(sigmoid),
                                                   ORTBRIDGE_SAME(gelu),
                                                   ORTBRIDGE_SAME(gelu_slope),
                                                   ORTBRIDGE_SAME(gelu_tanh),
                                                   ORTBRIDGE_SAME(gelu_tanh_slope)};
#undef ORTBRIDGE_SAME
  for (const auto& [known, code] : kCodes) {
    if (known == primitive) return code;
  }
  return std::nullopt;
}

bool is_real(DType dtype) { return dtype == DType::float32 || is_half(dtype); }

struct HalfCodes {
  Code load, store, round;
};

HalfCodes codes_for(DType half) {
  return half == DType::float16
             ? HalfCodes{Code::load_float16, Code::store_float16, Code::round_to_float16}
             : HalfCodes{Code::load_bfloat16, Code::store_bfloat16, Code::round_to_bfloat16};
}

}  // namespace

class Program::Linker {
 public:
  explicit Linker(const Program& program) : program_(program), values_(program.values_) {}

  std::optional<Chain> run() {
    if (values_.size() > Chain::kMostValues || !program_.random_steps_.empty()) return std::nullopt;
    chain_.float_inputs.assign(program_.inputs_.size(), -1);
    int last_read = 0;
    for (const Term& value : values_) {
      if (value.kind == Kind::input) last_read = std::max(last_read, value.last_reader);
    }
    std::vector<bool> stored(program_.stores_.size());
    for (int i = 0; i < values_.size(); ++i) {
      if (!define(i)) return std::nullopt;
      // An output may be an input's memory, so it waits until they have all been read.
      if (values_[i].store < 0 || i < last_read) continue;
      store(values_[i].store);
      stored[values_[i].store] = true;
    }
    for (int part = 0; part < stored.size(); ++part) {
      if (!is_real(values_[program_.stores_[part]].dtype)) return std::nullopt;
      if (!stored[part]) store(part);
    }
    drop_needless_links();
    save_in_registers();
    return chain_.links.size() <= Chain::kMostLinks ? std::optional(chain_) : std::nullopt;
  }

 private:
  // Gives the value a home, from which links can read it.
  bool define(int index) {
    const Term& value = values_[index];
    Link& home = homes_.emplace_back(Link{Code::load, Place::spill, index});
    if (!is_real(value.dtype) && value.dtype != DType::boolean) return false;
    if (value.kind == Kind::constant) {
      if (value.dtype == DType::boolean) return false;
      home = {Code::load, Place::constant, static_cast<int>(chain_.constants.size())};
      const Step widen = scalar_step(Primitive::cast, value.dtype, DType::float32);
      widen({1,
             kSplatLanes,
             chain_.constants.emplace_back().lanes,
             0,
             {{program_.constants_[value.source].bytes, 0, 0}}});
      return true;
    }
    if (value.kind == Kind::input && value.dtype == DType::float32) {
      home = {Code::load, Place::window, value.source};
      chain_.float_inputs[value.source] = index;
      return true;
    }
    if (value.kind == Kind::input) {
      const Code code =
          value.dtype == DType::boolean ? Code::load_bool : codes_for(value.dtype).load;
      chain_.links.push_back({code, Place::window, value.source});
    } else if (!compute(value)) {
      return false;
    }
    held_ = index;
    apply(Code::store, index);
    return true;
  }

  bool compute(const Term& value) {
    const auto [first, second, third] = value.operands;
    if (value.primitive == Primitive::cast) {
      hold(first);
      if (is_half(value.dtype)) chain_.links.push_back({codes_for(value.dtype).round});
      return is_real(value.dtype) && is_real(values_[first].dtype);
    }
    const std::optional<Code> code = code_of(value.primitive);
    const bool compares = code == Code::lt || code == Code::le;
    if (!code || (compares && values_[first].dtype == DType::boolean)) return false;
    if (held_ == second && (code == Code::add || code == Code::mul || code == Code::sub)) {
      apply(code == Code::sub ? Code::sub_from : *code, first);
      return true;
    }
    if (code == Code::where && (held_ == second || held_ == third)) {
      apply(held_ == second ? Code::where_chosen : Code::where_refused, first);
      apply(Code::where, held_ == second ? third : second);
      return true;
    }
    hold(first);
    if (value.operand_count == 1) chain_.links.push_back({*code});
    if (value.operand_count > 1) apply(*code, second);
    if (value.operand_count > 2) apply(*code, third);
    return true;
  }

  void apply(Code code, int operand) {
    chain_.links.push_back({code, homes_[operand].place, homes_[operand].index});
    if (code != Code::store) is_read_[operand] = true;
  }

  void hold(int index) {
    if (held_ != index) apply(Code::load, index);
    held_ = index;
  }

  void store(int part) {
    const int index = program_.stores_[part];
    hold(index);
    chain_.links.push_back(
        {is_half(values_[index].dtype) ? codes_for(values_[index].dtype).store : Code::store,
         Place::window, static_cast<int>(program_.inputs_.size()) + part});
  }

  void drop_needless_links() {
    std::vector<Link>& links = chain_.links;
    std::erase_if(links, [&](const Link& link) {
      return link.code == Code::store && link.place == Place::spill && !is_read_[link.index];
    });
    // The last store rounds by itself.
    for (const HalfCodes half : {codes_for(DType::bfloat16), codes_for(DType::float16)}) {
      if (links.back().code == half.store && links.end()[-2].code == half.round)
        links.erase(links.end() - 2);
    }
  }

  // Moves to the registers those spills that end soonest, which is as many as can be.
  void save_in_registers() {
    std::vector<Link>& links = chain_.links;
    std::vector<int> first_use(values_.size(), -1);
    std::vector<int> last_use(values_.size(), -1);
    std::vector<bool> is_barred(values_.size());
    bool is_second = false;
    for (int i = 0; i < links.size(); ++i) {
      const auto [code, place, index] = links[i];
      if (place == Place::spill && index >= 0) {
        (code == Code::store ? first_use : last_use)[index] = i;
        if (is_second) is_barred[index] = true;
      }
      is_second = !is_second && code >= Code::where && code <= Code::where_refused;
    }
    for (int i = 0, free_from = 0; i < links.size(); ++i) {
      const int value = links[i].place == Place::spill ? links[i].index : -1;
      if (value < 0 || last_use[value] != i || first_use[value] < free_from || is_barred[value])
        continue;
      for (int k = first_use[value]; k <= i; ++k) {
        if (links[k].place == Place::spill && links[k].index == value)
          links[k].place = Place::saved;
      }
      free_from = i;
    }
  }

  const Program& program_;
  const std::vector<Term>& values_;
  Chain chain_;
  std::vector<Link> homes_;
  bool is_read_[Chain::kMostValues] = {};
  int held_ = -1;
};

void Program::link() { chain_ = Linker(*this).run().value_or(Chain()); }

}  // namespace ortbridge::kernels::pointwise
