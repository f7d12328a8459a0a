// Runs one op for test_neon.py, where there is no Python: driver OP NUMBER...
// Tensors come on standard input, each after its size in bytes. The result goes to standard output as fp32.
#include <cstdio>
#include <list>

#include "causal_conv.h"
#include "delta_rule.h"
#include "latent_attention.h"
#include "program.h"
#include "roofline.h"
#include "sampling.h"

using namespace NYBBLE_MODULE;

char** arguments;
double number() { return std::atof(*arguments++); }

template <class T>
T* zeroed(Index count) {
  static std::list<std::vector<T>> kept;
  return kept.emplace_back(count).data();
}

template <class T>
T* tensor() {
  int64_t nbytes = 0;
  if (std::fread(&nbytes, sizeof nbytes, 1, stdin) != 1 || nbytes == 0) return nullptr;
  T* data = zeroed<T>(nbytes / sizeof(T));
  return std::fread(data, nbytes, 1, stdin) == 1 ? data : nullptr;
}

Rows input() {
  const Index width = number();
  return {tensor<float>(), width, width};
}

// One new sequence, in slot 0.
StateTable one_sequence(Index num_rows) {
  int32_t *starts = zeroed<int32_t>(2), *source = zeroed<int32_t>(1), *zero = zeroed<int32_t>(1);
  starts[1] = num_rows;
  *source = kNoSlot;
  return {starts, source, zero, zero, zero};
}

int main(int, char** argv) {
  const std::string op = argv[1];
  arguments = argv + 2;
  if (op == "isa") return std::printf("%s", supported_isas()[0].c_str()) < 0;

  Pool pool(2);
  Program program;
  const Index num_rows = number(), width = number(), stride = round_up(width, kTilePanels * kLanes);
  const Rows x = input(), out{zeroed<float>(num_rows * stride), stride, width};
  if (op == "linear") {
    Panels w{Format(int(number())), width, x.width, int(number()), Index(number()), number() != 0, Index(number())};
    const uint8_t* values = tensor<uint8_t>();
    const Half *scales = tensor<Half>(), *zeros = tensor<Half>();
    const uint8_t* history = nullptr;
    if (w.is_trellis()) {
      const uint8_t* tables = tensor<uint8_t>();
      history = tensor<uint8_t>();
      set_trellis(w, tables, tables + 16, history != nullptr);
    }
    w.data = zeroed<uint8_t>(w.nbytes());
    const int8_t* multipliers = w.has_superblocks() ? tensor<int8_t>() : nullptr;
    const int8_t* min_multipliers = w.has_superblocks() ? tensor<int8_t>() : nullptr;
    const bool int8 = number();
    if (const float* table = tensor<float>()) {
      const float step = number(), offset = number();
      set_table(w, table, tensor<int8_t>(), step, offset);
    }
    for (Index panel = 0; panel < w.num_panels(); ++panel) {
      if (w.has_superblocks()) {
        repack_superblocks(w, panel, values, {scales, multipliers}, {zeros, min_multipliers});
      } else {
        repack_panel(w, panel, values, scales, zeros, history);
      }
    }
    if (int8 && w.takes_int8()) {
      program.int8_linears(x, {{w, out}});
    } else {
      program.float_linear(x, w, out);
    }
  } else if (op == "prepare") {
    program.row_ops({prepare_op(x, nullptr, tensor<float>(), number(), out)});
  } else if (op == "norm") {
    program.row_ops({norm_op(x, tensor<float>(), nullptr, width, 1e-5f, true, out)});
  } else if (op == "silu") {
    program.row_ops({activate_op(x, Activation::silu, std::nullopt, out)});
  } else if (op == "attention") {  // of one KV head in blocks 0, 1, ..., so `counting` is positions, slots and table
    int32_t *counting = zeroed<int32_t>(num_rows), *starts = zeroed<int32_t>(2);
    std::iota(counting, counting + num_rows, 0);
    starts[1] = num_rows;
    const Rows k = input(), v = input();
    const Index size = 4 * round_up(num_rows, kPage) * k.width;
    const Format format = Format(int(number()));
    const float* sinks = tensor<float>();
    const float soft_cap = sinks ? number() : 0;
    program.attention({x, k, v, out, format, zeroed<float>(size), zeroed<float>(size), 1, k.width, counting, counting,
                       starts, counting, 0, 0.2f, num_rows, sinks, soft_cap});
  } else if (op == "latent") {  // in blocks as above
    int32_t* counting = zeroed<int32_t>(num_rows);
    std::iota(counting, counting + num_rows, 0);
    auto describe = [&](Rows q, Rows v) {
      float* pages = zeroed<float>(4 * round_up(num_rows, kPage) * v.width);
      return Attention{q, {}, v, out, Format::fp16, nullptr, pages, 1, v.width, counting, counting,
                       one_sequence(num_rows).starts, counting, 0, 0.2f, num_rows, nullptr, 0};
    };
    const Rows q_rope = input(), latent = input(), k_rope = input();
    latent_attention(pool, {describe(x, latent), describe(q_rope, k_rope)}, num_rows);
  } else if (op == "conv") {
    const Index num_taps = number();
    const Rows slots{zeroed<float>(num_taps * width), 0, 0};
    causal_conv(pool, {x, out, tensor<float>(), num_taps, slots, one_sequence(num_rows)}, num_rows);
  } else if (op == "delta") {  // of one key head
    const Rows k = input(), v = input(), a = input(), b = input(), slots{zeroed<float>(k.width * width), 0, 0};
    const float *rates = tensor<float>(), *dt_bias = tensor<float>();
    delta_rule(pool, {x, k, v, a, b, out, rates, dt_bias, k.width, slots, 0, one_sequence(num_rows)}, num_rows);
  } else if (op == "route") {
    program.row_ops({route_op(x, {true, width / 2, true, 1, 1, 1, nullptr, nullptr}, out)});
  } else if (op == "sample") {
    for (Index row = 0; row < num_rows; ++row) *out[row] = sample_row(x[row], x.width, {1, 0, 0.9, 0, 0.4});
  }
  program.run(pool, num_rows, num_rows);
  for (Index row = 0; row < num_rows; ++row) std::fwrite(out[row], sizeof(float), width, stdout);
}
