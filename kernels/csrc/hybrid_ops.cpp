// The Python binding of the kernels for recurrent layers and latent attention. Each function appends one to a program.
#include <nanobind/nanobind.h>

#include "causal_conv.h"
#include "delta_rule.h"
#include "head_linear.h"
#include "latent_attention.h"
#include "program.h"

namespace nb = nanobind;

namespace NYBBLE_MODULE {
namespace {

using Address = uintptr_t;

const int32_t* indices(Address address) { return reinterpret_cast<const int32_t*>(address); }
const float* floats(Address address) { return reinterpret_cast<const float*>(address); }

void init_state_table(StateTable* self, Address starts, Address sources, Address slots, Address num_accepted,
                      Address num_drafts) {
  new (self) StateTable{indices(starts), indices(sources), indices(slots), indices(num_accepted), indices(num_drafts)};
}

void append_causal_conv(Program& program, Rows x, Address taps, Index num_taps, Rows slots, StateTable table,
                        Rows out) {
  const CausalConv op{x, out, floats(taps), num_taps, slots, table};
  program.append([op](Pool& pool, Index num_rows) { causal_conv(pool, op, num_rows); });
}

void append_delta_rule(Program& program, Rows q, Rows k, Rows v, Rows a, Rows b, Address decay_rates, Address dt_bias,
                       Index key_dim, Rows slots, Index max_drafts, StateTable table, Rows out) {
  const DeltaRule op{q, k, v, a, b, out, floats(decay_rates), floats(dt_bias), key_dim, slots, max_drafts, table};
  program.append([op](Pool& pool, Index num_rows) { delta_rule(pool, op, num_rows); });
}

void append_head_linear(Program& program, Rows x, const Panels& stacked, Index num_heads, Rows out) {
  const HeadLinear op{x, stacked, num_heads, out};
  program.append([op](Pool& pool, Index num_rows) { head_linear(pool, op, num_rows); });
}

void append_latent_attention(Program& program, Rows q_latent, Rows q_rope, Rows latent, Rows k_rope, Format format,
                             Address latent_pages, Address rope_pages, Address positions, Address slots,
                             Address seq_starts, Address block_tables, Index table_stride, float scale, Rows out) {
  auto describe = [&](Rows queries, Rows new_vectors, Address pages) {
    Attention a{};
    a.q = queries;
    a.v = new_vectors;
    a.out = out;
    a.format = format;
    a.values = reinterpret_cast<void*>(pages);
    a.num_kv_heads = 1;
    a.head_dim = new_vectors.width;
    a.positions = indices(positions);
    a.slots = indices(slots);
    a.seq_starts = indices(seq_starts);
    a.block_tables = indices(block_tables);
    a.table_stride = table_stride;
    a.scale = scale;
    a.window = std::numeric_limits<int32_t>::max();
    return a;
  };
  const LatentAttention op{describe(q_latent, latent, latent_pages), describe(q_rope, k_rope, rope_pages)};
  program.append([op](Pool& pool, Index num_rows) { latent_attention(pool, op, num_rows); });
}

}  // namespace

void bind_hybrid_ops(nb::module_& m) {
  nb::class_<StateTable>(m, "StateTable").def("__init__", &init_state_table);
  m.def("append_causal_conv", &append_causal_conv);
  m.def("append_delta_rule", &append_delta_rule);
  m.def("append_head_linear", &append_head_linear);
  m.def("append_latent_attention", &append_latent_attention);
}

}  // namespace NYBBLE_MODULE
