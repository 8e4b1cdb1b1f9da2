// Cuts matmuls into work for the threads.
//
// The tokens are cut into tiles, which one call of a kernel takes, and "prepared": converted to the type and layout
// that it reads. A band is several tiles. An item, which a thread claims, is one band times one panel of the weights.
#include <algorithm>

#include "runtime/context.h"

namespace lightshard {
namespace {

// A band stays in the second-level cache while every panel passes it.
constexpr Index kBandBytes = 384 << 10;
constexpr Index kLeastBandRows = 48;
// In bytes for each output of a panel, since a wider panel is read faster.
constexpr Index kPrefetchDistance = 96, kRunPrefetchDistance = 40;
constexpr Index kLeastItemsPerThread = 4;

struct Plan {
  const Matmul* matmul;
  const MatmulKernel* kernel;
  bool widens;
  Index copies;  // rows for each token: 2 with `Precision::Refined`
  Index blocks, row_bytes, panels, panel_bytes, tiles, bands;
  Index run_length;  // above 0 if tiles take panels that are this far apart, and so walk several runs of panels at once
  Index items;
  Index prepared_start, first_tile, first_item;

  // Tiles are of about equal height, since a thin one would run at a fraction of the speed.
  Index first_row(Index tile) const { return tile * matmul->x.count / tiles; }
};

Plan plan_matmul(const Context& context, const Matmul& matmul, Precision precision) {
  const Panels& panels = matmul.panels;
  Plan plan{};
  plan.matmul = &matmul;
  plan.widens = precision == Precision::Exact && layout_of(panels.format).integers();
  plan.kernel = &context.kernels.matmuls[static_cast<int>(plan.widens ? Format::F32 : panels.format)];
  plan.blocks = divide_up(panels.inputs, kBlock);
  plan.copies = precision == Precision::Refined && plan.kernel->remainder ? 2 : 1;
  plan.row_bytes = plan.copies * plan.blocks * plan.kernel->prepared_block_bytes;
  plan.panels = divide_up(panels.outputs, context.outputs_per_panel(panels));
  plan.panel_bytes = context.panel_bytes(panels.format, panels.inputs);
  plan.tiles = divide_up(matmul.x.count, plan.kernel->tile_rows / plan.copies);
  plan.bands = divide_up(matmul.x.count, std::max(kLeastBandRows, kBandBytes / std::max<Index>(plan.row_bytes, 1)));
  plan.items = plan.bands * plan.panels;
  const Index threads = context.pool.size(), share = divide_up(plan.panels, threads);
  if (!plan.widens && matmul.x.count * plan.copies <= plan.kernel->rows_beside_several_panels &&
      share > kLeastItemsPerThread) {
    plan.run_length = std::max(divide_up(share, kMostTilePanels), kLeastItemsPerThread);
    plan.items = threads * plan.run_length;
  }
  return plan;
}

const Plan& find_plan(const std::vector<Plan>& plans, Index Plan::* first, Index item) {
  return *(std::partition_point(plans.begin(), plans.end(), [&](const Plan& plan) { return plan.*first <= item; }) - 1);
}

void gather_inputs(const Panels& panels, const float* x, float* out) {
  if (!panels.order) return void(std::copy_n(x, panels.inputs, out));
  for (Index i = 0; i < panels.inputs; ++i) out[i] = panels.order[i] < 0 ? 0 : x[panels.order[i]];
}

void prepare_tile(const Plan& plan, Index tile, Byte* prepared, float* scratch) {
  const Rows& x = plan.matmul->x;
  const Index first = plan.first_row(tile), count = plan.first_row(tile + 1) - first;
  Rows rows{x[first], count, x.width, x.stride};
  if (const Panels& panels = plan.matmul->panels; plan.copies == 2 || panels.order) {
    rows = {scratch, plan.copies * count, panels.inputs, panels.inputs};
    for (Index row = 0; row < count; ++row) {
      gather_inputs(panels, x[first + row], rows[row]);
      if (plan.copies == 2) plan.kernel->remainder(rows[row], rows.width, rows[count + row]);
    }
  }
  plan.kernel->prepare(rows, prepared + plan.prepared_start + first * plan.row_bytes);
}

// The place in `out` of a panel's results for some tokens.
Rows target_of(const Context& context, const Matmul& matmul, Index panel, Index row, Index rows) {
  const Index most = context.outputs_per_panel(matmul.panels), column = panel * most;
  const Index width = std::min(most, matmul.panels.outputs - column);
  return {matmul.out[row] + matmul.panels.first_output + column, rows, width, matmul.out.stride};
}

void finish(const Context& context, const Plan& plan, Index panel, float* sums, const Rows& target) {
  const Panels& panels = plan.matmul->panels;
  const Index count = target.count * context.panel_width();
  if (plan.copies == 2) context.kernels.add_scaled(sums + count, 1, count, sums);
  context.kernels.finish(sums, panels, panels.bias ? panels.bias + panel * context.panel_width() : nullptr, target);
}

// For so few tokens that the matmul is memory-bound. Each thread's share of the panels is cut into runs, and an item
// takes one panel from each.
void multiply_runs(const Context& context, const Plan& plan, Index item, const Byte* prepared) {
  const Index threads = context.pool.size(), share = item / plan.run_length;
  const Index first = share * plan.panels / threads + item % plan.run_length, end = (share + 1) * plan.panels / threads;
  const Index panels = divide_up(end - first, plan.run_length), rows = plan.matmul->x.count;
  const Byte* weights = plan.matmul->panels.data + first * plan.panel_bytes;
  alignas(kCacheLine) float sums[kMostTileRows * kWidestPanel];
  plan.kernel->multiply({weights, panels, plan.run_length * plan.panel_bytes, prepared + plan.prepared_start,
                         plan.blocks, rows * plan.copies, weights + kRunPrefetchDistance * context.panel_width(), 1},
                        sums);
  for (Index i = 0, panel = first; i < panels; ++i, panel += plan.run_length) {
    finish(context, plan, panel, sums + i * rows * plan.copies * context.panel_width(),
           target_of(context, *plan.matmul, panel, 0, rows));
  }
}

void multiply_band(const Context& context, const Plan& plan, Index item, const Byte* prepared, float* widened) {
  const Panels& panels = plan.matmul->panels;
  const Index band = item / plan.panels, panel = item % plan.panels;
  const Index first_tile = band * plan.tiles / plan.bands, tiles = (band + 1) * plan.tiles / plan.bands - first_tile;
  const Byte* weights = panels.data + panel * plan.panel_bytes;
  if (plan.widens) {
    context.kernels.widen[static_cast<int>(panels.format)](weights, 0, plan.blocks, widened);
    weights = reinterpret_cast<const Byte*>(widened);
  }
  alignas(kCacheLine) float sums[kMostTileRows * kWidestPanel];
  for (Index i = 0; i < tiles; ++i) {
    const Index row = plan.first_row(first_tile + i), rows = plan.first_row(first_tile + i + 1) - row;
    // Several tiles fetch the next panel between them, so that memory is busy while they all compute.
    const Byte* ahead = weights + (tiles == 1 ? kPrefetchDistance * context.panel_width()
                                              : plan.panel_bytes + i * plan.panel_bytes / tiles);
    const Byte* x = prepared + plan.prepared_start + row * plan.row_bytes;
    const Rows target = target_of(context, *plan.matmul, panel, row, rows);
    for (Index j = 0; j < rows; ++j) {
      __builtin_prefetch(target[j], 1, 2);
      __builtin_prefetch(target[j] + target.width - 1, 1, 2);
    }
    plan.kernel->multiply({weights, 1, 0, x, plan.blocks, rows * plan.copies, ahead, static_cast<int>(tiles)}, sums);
    finish(context, plan, panel, sums, target);
  }
}

void multiply_stage(Context& context, const std::vector<Matmul>& matmuls, Precision precision, bool gated_by_out) {
  std::vector<Plan> plans;
  Index prepared_bytes = 0, tiles = 0, items = 0, inputs = 0, work = 0, scratch_floats = 0;
  for (const Matmul& matmul : matmuls) {
    const Panels& panels = matmul.panels;
    if ((panels.ending == Ending::GatedByOut) != gated_by_out || matmul.x.count == 0 || panels.outputs == 0) continue;
    require(matmul.x.width == panels.width && matmul.x.count == matmul.out.count &&
                panels.first_output + panels.outputs <= matmul.out.width,
            "the shapes of a matmul do not match");
    Plan& plan = plans.emplace_back(plan_matmul(context, matmul, precision));
    plan.prepared_start = prepared_bytes, plan.first_tile = tiles, plan.first_item = items;
    prepared_bytes += round_up(matmul.x.count * plan.row_bytes, kCacheLine);
    tiles += plan.tiles;
    items += plan.items;
    inputs += matmul.x.count * panels.inputs;
    work += divide_up(matmul.x.count, 4) * panels.inputs * panels.outputs;
    if (plan.widens) scratch_floats = std::max(scratch_floats, plan.blocks * kBlock * context.panel_width());
    if (plan.copies == 2 || panels.order) scratch_floats = std::max(scratch_floats, kMostTileRows * panels.inputs);
  }
  Byte* prepared = context.prepared_inputs.reserve<Byte>(prepared_bytes);
  const PerThread scratch = context.per_thread(scratch_floats);
  context.pool.for_each(tiles, 4 * inputs, [&](Index tile, int thread) {
    const Plan& plan = find_plan(plans, &Plan::first_tile, tile);
    prepare_tile(plan, tile - plan.first_tile, prepared, scratch[thread]);
  });
  context.pool.for_each(items, work, [&](Index item, int thread) {
    const Plan& plan = find_plan(plans, &Plan::first_item, item);
    if (plan.run_length) return multiply_runs(context, plan, item - plan.first_item, prepared);
    multiply_band(context, plan, item - plan.first_item, prepared, scratch[thread]);
  });
}

}  // namespace

void multiply(Context& context, const std::vector<Matmul>& matmuls, Precision precision) {
  multiply_stage(context, matmuls, precision, false);
  multiply_stage(context, matmuls, precision, true);
}

void run(Context& context, const Linear& op, const Panels* parts) {
  std::vector<Matmul> matmuls;
  for (Index part = 0; part < op.parts; ++part) {
    const Index width = op.by_head ? op.x.width / op.parts : op.x.width;
    const Rows x{op.x.data + (op.by_head ? part * width : 0), op.x.count, width, op.x.stride};
    matmuls.push_back({x, parts[part], op.out});
  }
  multiply(context, matmuls, op.precision);
}

}  // namespace lightshard
