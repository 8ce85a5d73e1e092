// Linear algebra on small dense matrices. These kernels have no definition in standard ONNX.
#include <algorithm>

#include "ir/window.h"
#include "ops/linear/matmul.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// Past these sizes LAPACK's blocked routines, which PyTorch calls, repay leaving the graph.
constexpr int64_t kLargestDirect = 128;
constexpr int64_t kLargestIterative = 64;

void require_served(Value a, int64_t largest) {
  unsupported_if(a.dtype() != DType::float32 && a.dtype() != DType::float64, "this dtype");
  if (min(a.size(-2), a.size(-1)).at_least(largest + 1)) {
    throw Unsupported("matrices larger than " + std::to_string(largest) + " by " +
                      std::to_string(largest));
  }
}

Value matrices(const Call& call, const char* name, int64_t largest = kLargestDirect) {
  require_served(call.tensor(name), largest);
  return call.tensor(name);
}

Shape batch_of(Value x, int item_rank = 2) {
  return {x.shape().begin(), x.shape().end() - item_rank};
}

Shape joined(Shape batch, const Shape& item) {
  batch.insert(batch.end(), item.begin(), item.end());
  return batch;
}

Value repeated(Builder& b, Value x, const Shape& batch, int item_rank = 2) {
  return b.expand(x, joined(batch, {x.shape().end() - item_rank, x.shape().end()}));
}

Value transposed(Builder& b, Value x, bool wanted = true) {
  return wanted ? b.swap_axes(x, -2, -1) : x;
}

// The kernels write matrices by columns, as eager does.
Type by_columns(Value like, const Size& rows, const Size& columns) {
  return {like.dtype(), joined(batch_of(like), {columns, rows})};
}
Type by_columns(Value like) { return by_columns(like, like.size(-2), like.size(-1)); }

Size steps(Value a) { return min(a.size(-2), a.size(-1)); }
Type diagonal_type(Value a, DType dtype) { return {dtype, joined(batch_of(a), {steps(a)})}; }

// A kernel whose result has the shape of its operand `like`.
Value transform(Builder& b, FusedName name, Values inputs, Value like, Attributes attributes) {
  return transposed(b,
                    b.fused(name, std::move(inputs), {by_columns(like)}, std::move(attributes))[0]);
}

// Each element's row less its column.
Value depth(Builder& b, const Size& rows, const Size& columns) {
  return b.iota(rows, 0, 2) - b.iota(columns);
}

Value identity(Builder& b, const Size& rows, const Size& columns, DType dtype) {
  return b.cast(b.eq(depth(b, rows, columns), 0), dtype);
}

// The first `rows` rows of the upper triangle.
Value upper_part(Builder& b, Value a, const Size& rows) {
  return b.where(b.le(depth(b, rows, a.size(-1)), 0), b.slice(a, -2, 0, rows), 0);
}

void check_info(Builder& b, Value info, const std::string& message) {
  b.check(b.eq(info, 0), "torch.linalg." + message, {{"bad_matrix", 1}});
}

Value solve_triangular(Builder& b, Value a, Value right, bool upper, bool unit = false) {
  const Shape batch = broadcast(batch_of(a), batch_of(right));
  right = repeated(b, right, batch);
  return transform(b, "SolveTriangular", {repeated(b, a, batch), right}, right,
                   {{"upper", int64_t{upper}}, {"unit", int64_t{unit}}});
}

Value swap_rows(Builder& b, Value x, Value pivots, bool undo) {
  const Shape batch = broadcast(batch_of(x), batch_of(pivots, 1));
  x = repeated(b, x, batch);
  return transform(b, "SwapRows", {x, repeated(b, pivots, batch, 1)}, x, {{"undo", int64_t{undo}}});
}

// LU, pivots, info
Values factor_lu(Builder& b, Value a) {
  Values factors =
      b.fused("LuFactor", {a},
              {by_columns(a), diagonal_type(a, DType::int32), {DType::int32, batch_of(a)}});
  factors[0] = transposed(b, factors[0]);
  return factors;
}

// The X of A X = B, or of X A = B unless `left`. With `adjoint`, A is transposed.
Value solve_lu(Builder& b, Value lu, Value pivots, Value right, bool left, bool adjoint) {
  Value x = transposed(b, right, !left);
  if (adjoint == left) {
    x = solve_triangular(b, transposed(b, lu), x, false);
    x = swap_rows(b, solve_triangular(b, transposed(b, lu), x, true, true), pivots, true);
  } else {
    x = solve_triangular(b, lu, swap_rows(b, x, pivots, false), false, true);
    x = solve_triangular(b, lu, x, true);
  }
  return transposed(b, x, !left);
}

// P, L, U
Values unpack_lu(Builder& b, Value lu, Value pivots) {
  const Size& m = lu.size(-2);
  const Size k = steps(lu);
  return {pivots ? swap_rows(b, identity(b, m, m, lu.dtype()), pivots, true) : Value(),
          b.where(b.gt(depth(b, m, k), 0), b.slice(lu, -1, 0, k), identity(b, m, k, lu.dtype())),
          upper_part(b, lu, k)};
}

Values pivoted_lu(Builder& b, const Call& call) {
  unsupported_if(call.has("pivot") && !call.flag("pivot"), "pivot=False");
  const Value a = matrices(call, "A");
  Values factors = factor_lu(b, a);
  if (call.has("check_errors") && call.flag("check_errors")) {
    check_info(b, factors[2],
               call.has("B") ? "solve: the input matrix is singular"
                             : "lu_factor: the diagonal of U holds a zero");
  }
  return factors;
}
const Lowering kLuFactor({"aten.linalg_lu_factor_ex"}, pivoted_lu);

const Lowering kLu({"aten.linalg_lu"}, [](Builder& b, const Call& call) {
  const Values factors = pivoted_lu(b, call);
  return unpack_lu(b, factors[0], factors[1]);
});

const Lowering kLuUnpack({"aten.lu_unpack"}, [](Builder& b, const Call& call) {
  const Value pivots = call.flag("unpack_pivots") ? call.tensor("LU_pivots") : Value();
  Values parts = unpack_lu(b, matrices(call, "LU_data"), pivots);
  if (!pivots) parts[0] = b.zeros(call.result(0));
  if (!call.flag("unpack_data")) parts[1] = parts[2] = b.zeros(call.result(1));
  return parts;
});

const Lowering kLuSolve({"aten.linalg_lu_solve"}, [](Builder& b, const Call& call) -> Values {
  return {solve_lu(b, matrices(call, "LU"), call.tensor("pivots"), call.tensor("B"),
                   call.flag("left"), call.flag("adjoint"))};
});

const Lowering kSolve({"aten._linalg_solve_ex"}, [](Builder& b, const Call& call) -> Values {
  const Values factors = pivoted_lu(b, call);
  const Value right = call.tensor("B");
  const bool vectors = right.rank() == 1 || right.shape() == batch_of(factors[0], 1);
  const Value x = solve_lu(b, factors[0], factors[1], vectors ? b.unsqueeze(right, -1) : right,
                           call.flag("left"), false);
  return {vectors ? b.squeeze(x, -1) : x, factors[0], factors[1], factors[2]};
});

Values determinant(Builder& b, const Call& call) {
  // Eager factors the transpose of a contiguous matrix, and its gradient counts on that.
  const Value a = matrices(call, "A");
  const Shape& strides = call.traced("A").strides;
  const std::optional<Integers> order = dense_order(a.shape(), strides);
  Integers moved = order.value_or(Integers());
  std::erase_if(moved, [&](int64_t axis) { return a.size(axis) == 1; });
  const Values factors = factor_lu(b, transposed(b, a, order && std::ranges::is_sorted(moved)));
  const Type& type = call.result();
  const Values forms = b.fused("Determinant", {factors[0], factors[1]}, {type, type, type});
  if (call.is("aten._linalg_det")) return {forms[0], factors[0], factors[1]};
  return {forms[1], forms[2], factors[0], factors[1]};
}
const Lowering kDeterminant({"aten._linalg_det", "aten._linalg_slogdet"}, determinant);

Values cholesky(Builder& b, const Call& call) {
  const bool upper = call.flag("upper");
  const Value a = transposed(b, matrices(call, "self"), upper);
  Values results = b.fused("Cholesky", {a}, {by_columns(a), {DType::int32, batch_of(a)}});
  results[0] = transposed(b, results[0], !upper);
  if (call.is("aten.cholesky") || call.flag("check_errors")) {
    check_info(b, results[1], "cholesky: the input is not positive-definite");
  }
  results.resize(call.result_count());
  return results;
}
const Lowering kCholesky({"aten.cholesky", "aten.linalg_cholesky_ex"}, cholesky);

Values cholesky_solve(Builder& b, const Call& call) {
  const bool inverse = call.is("aten.cholesky_inverse");
  const Value lower =
      transposed(b, matrices(call, inverse ? "self" : "input2"), call.flag("upper"));
  const Size& n = lower.size(-1);
  if (inverse) {
    check_info(b, b.eq(lower, 0) & b.eq(depth(b, n, n), 0),
               "cholesky_inverse: the diagonal holds a zero");
  }
  const Value right = inverse ? identity(b, n, n, lower.dtype()) : call.tensor("self");
  const Value half = solve_triangular(b, lower, right, false);
  return {solve_triangular(b, transposed(b, lower), half, true)};
}
const Lowering kCholeskySolve({"aten.cholesky_solve", "aten.cholesky_inverse"}, cholesky_solve);

Values linalg_solve_triangular(Builder& b, const Call& call) {
  const bool turned = !call.flag("left");
  const Value a = transposed(b, matrices(call, "self"), turned);
  unsupported_if(call.tensor("B").dtype() != a.dtype(), "operands of two dtypes");
  const Value x = solve_triangular(b, a, transposed(b, call.tensor("B"), turned),
                                   call.flag("upper") != turned, call.flag("unitriangular"));
  return {transposed(b, x, turned)};
}
const Lowering kSolveTriangular({"aten.linalg_solve_triangular"}, linalg_solve_triangular);

const Lowering kTriangularSolve({"aten.triangular_solve"}, [](Builder& b, const Call& call) {
  const Value a = matrices(call, "A");
  const bool turned = call.flag("transpose");
  return Values{solve_triangular(b, transposed(b, a, turned), call.tensor("self"),
                                 call.flag("upper") != turned, call.flag("unitriangular")),
                a};
});

// R above the reflectors, tau
Values reflectors(Builder& b, Value a) {
  const Values results = b.fused("Reflectors", {a}, {by_columns(a), diagonal_type(a, a.dtype())});
  return {transposed(b, results[0]), results[1]};
}

Value reflect(Builder& b, Value a, Value tau, Value x, bool transpose) {
  x = repeated(b, x, batch_of(a));
  return transform(b, "Reflect", {a, tau, x}, x, {{"transpose", int64_t{transpose}}});
}

Value columns_of_q(Builder& b, Value a, Value tau, const Size& count) {
  return reflect(b, a, tau, identity(b, a.size(-2), count, a.dtype()), false);
}

const Lowering kGeqrf({"aten.geqrf"}, [](Builder& b, const Call& call) {
  return reflectors(b, matrices(call, "self"));
});

const Lowering kQr({"aten.linalg_qr"}, [](Builder& b, const Call& call) -> Values {
  const Values packed = reflectors(b, matrices(call, "A"));
  const Size rank = call.result(1).shape.end()[-2];
  return {call.text("mode") == "r" ? b.zeros(call.result(0))
                                   : columns_of_q(b, packed[0], packed[1], rank),
          upper_part(b, packed[0], rank)};
});

const Lowering kOrgqr({"aten.linalg_householder_product"}, [](Builder& b, const Call& call) {
  const Value a = matrices(call, "input");
  return Values{columns_of_q(b, a, call.tensor("tau"), a.size(-1))};
});

const Lowering kOrmqr({"aten.ormqr"}, [](Builder& b, const Call& call) -> Values {
  const bool turned = !call.flag("left");
  const Value x = transposed(b, call.tensor("input3"), turned);
  const Value product = reflect(b, matrices(call, "self"), call.tensor("input2"), x,
                                call.flag("transpose") != turned);
  return {transposed(b, product, turned)};
});

// In these three, each element is two rows: see `Elements` in kernels/linalg/batch.h.
const Lowering kComplexLu({"ortbridge.complex_lu"}, [](Builder& b, const Call& call) -> Values {
  const Value a = matrices(call, "A");
  const Values factors =
      b.fused("LuFactor", {a}, {by_columns(a), call.result(1), call.result(2)}, {{"complex", 1}});
  if (call.flag("check_errors")) check_info(b, factors[2], "lu_factor: the matrix is singular");
  return {transposed(b, factors[0]), factors[1], factors[2]};
});

const Lowering kComplexQr({"ortbridge.complex_geqrf"}, [](Builder& b, const Call& call) -> Values {
  const Value a = matrices(call, "A");
  const Values packed =
      b.fused("Reflectors", {a}, {by_columns(a), call.result(1)}, {{"complex", 1}});
  return {transposed(b, packed[0]), packed[1]};
});

const Lowering kComplexReflect({"ortbridge.complex_reflect"}, [](Builder& b, const Call& call) {
  const Value a = matrices(call, "A"), x = repeated(b, call.tensor("C"), batch_of(a));
  return Values{transform(b, "Reflect", {a, call.tensor("tau"), x}, x,
                          {{"transpose", int64_t{call.flag("adjoint")}}, {"complex", 1}})};
});

const Lowering kExp({"aten.linalg_matrix_exp"}, [](Builder& b, const Call& call) -> Values {
  const Value a = b.widen(call.tensor("self"));
  require_served(a, kLargestIterative);
  return {transform(b, "MatrixExp", {a}, a, {})};
});

const Lowering kSvd({"aten._linalg_svd"}, [](Builder& b, const Call& call) -> Values {
  unsupported_if(call.flag("compute_uv"), "singular vectors, whose signs are LAPACK's choice");
  const Value a = matrices(call, "A", kLargestIterative);
  return {b.zeros(call.result(0)), b.fused("SingularValues", {a}, {call.result(1)})[0],
          b.zeros(call.result(2))};
});

const Lowering kEigh({"aten._linalg_eigh"}, [](Builder& b, const Call& call) -> Values {
  unsupported_if(call.flag("compute_v"), "eigenvectors, whose signs are LAPACK's choice");
  const bool upper = call.text("UPLO") == "U" || call.text("UPLO") == "u";
  const Value a = transposed(b, matrices(call, "A", kLargestIterative), upper);
  return {b.fused("SymmetricEigenvalues", {a}, {call.result(0)})[0], b.zeros(call.result(1))};
});

// S, U, Vh
Values singular_triples(Builder& b, Value a) {
  const Values svd = b.fused("SingularValues", {a},
                             {diagonal_type(a, a.dtype()), by_columns(a, a.size(-2), steps(a)),
                              by_columns(a, a.size(-1), steps(a))});
  return {svd[0], transposed(b, svd[1]), svd[2]};
}

const Lowering kSingularValues({"ortbridge.singular_values"}, [](Builder& b, const Call& call) {
  return singular_triples(b, matrices(call, "A", kLargestIterative));
});

const Lowering kEigenvalues({"ortbridge.symmetric_eigenvalues"}, [](Builder& b, const Call& call) {
  const Value a = matrices(call, "A", kLargestIterative);
  const Values pairs = b.fused("SymmetricEigenvalues", {a}, {call.result(0), by_columns(a)});
  return Values{pairs[0], transposed(b, pairs[1]), pairs[1]};
});

Values pseudo_inverse(Builder& b, const Call& call) {
  Value a = matrices(call, "self", kLargestIterative);
  const DType dtype = a.dtype();
  const Size m = a.size(-2), n = a.size(-1);
  if (call.flag("hermitian")) a = b.where(b.ge(depth(b, m, n), 0), a, transposed(b, a));
  const Values svd = singular_triples(b, a);
  const Value atol = call.has("atol") ? call.operand("atol", dtype) : b.tensor(0, dtype);
  const double epsilon = dtype == DType::float32 ? 0x1p-23 : 0x1p-52;
  const Value rtol = call.has("rtol")
                         ? call.operand("rtol", dtype)
                         : b.where(b.gt(atol, 0), 0, b.tensor(max(m, n), dtype) * epsilon);
  const Value floor =
      b.max(b.unsqueeze(atol, -1), b.unsqueeze(rtol, -1) * b.slice(svd[0], -1, 0, 1));
  const Value inverted = b.where(b.gt(svd[0], floor), 1 / svd[0], 0);
  return {transposed(b, matmul(b, svd[1] * b.unsqueeze(inverted, -2), svd[2]))};
}
const Lowering kPseudoInverse({"aten.linalg_pinv.atol_rtol_tensor"}, pseudo_inverse);

}  // namespace
}  // namespace ortbridge
