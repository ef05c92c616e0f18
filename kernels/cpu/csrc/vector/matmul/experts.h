// The matmuls of a layer's experts. Rows are sorted by expert, so each chosen expert's weights are
// read once, and the others' not at all.
#pragma once

#include "matmul.h"

namespace lockstep {
namespace {

// Some of one expert's rows. A band's `row` counts among the sorted choices.
struct Share {
  int expert;
  Band outer, inner;  // As the first matmul holds them, and the second.
  size_t inner_at;    // In bytes.
  int together;       // Panels in a task of the first matmul.
  int first_task;
};

class Mixture {
 public:
  // Sorts the choices, and cuts each expert's into shares.
  Mixture(const Context& context, const ExpertSums& op)
      : op_(op),
        pool_(context.pool),
        gate_up_panels_(2 * ceil_div(op.down.inputs, kPanel)),
        down_panels_(ceil_div(op.gate_up.inputs, kPanel)) {
    const int choices = op.rows * op.choices;
    int ends[kMostExperts] = {};
    for (int i = 0; i < choices; ++i)
      if (const int expert = held(i); expert >= 0) ++ends[expert];
    size_t inner_bytes = 0;
    for_shares(context, ends, [&](const Share& share) {
      ++count_, inner_bytes += share.inner.bytes;
      tasks_ = share.first_task + ceil_div(gate_up_panels_, share.together);
      held_bytes_ = share.outer.bytes > held_bytes_ ? share.outer.bytes : held_bytes_;
    });
    inner_ = static_cast<char*>(pool_.shared_scratch(inner_bytes + count_ * sizeof(Share) +
                                                     choices * (sizeof(int32_t) + sizeof(float))));
    Share* next = shares_ = reinterpret_cast<Share*>(inner_ + inner_bytes);
    for_shares(context, ends, [&](const Share& share) { *next++ = share; });
    rows_ = reinterpret_cast<int32_t*>(next), weights_ = reinterpret_cast<float*>(rows_ + choices);
    for (int expert = 0; expert < op.count; ++expert) ends[expert] = sorted_ += ends[expert];
    for (int i = choices; i--;)
      if (const int expert = held(i); expert >= 0)
        rows_[--ends[expert]] = i / op.choices, weights_[ends[expert]] = op.weights[i];
    Workspace::reserve(pool_, held_bytes_, max(op.gate_up.inputs, op.down.inputs));
  }

  // Each choice's `activation(gate) * up` goes to where the second matmul holds that row.
  void gate_and_up() const {
    pool_.run(tasks_, [&](int task, int thread) {
      const Share& share = share_of(task);
      const Matrix matrix = of_expert(op_.gate_up, share.expert, gate_up_panels_);
      const Band& band = share.outer;
      Workspace& space = Workspace::of(pool_, thread);
      if (space.row_held != band.row) {
        for (int r = 0; r < band.height; ++r)
          band.hold(r, op_.x + size_t(rows_[band.row + r]) * matrix.inputs, true, matrix,
                    space.held(), nullptr);
        space.row_held = band.row;
      }
      const int panel = (task - share.first_task) * share.together;
      const int count = min(share.together, gate_up_panels_ - panel);
      const bool last = panel + count == gate_up_panels_ && &share + 1 != shares_ + count_;
      const uint32_t* next =
          last ? of_expert(op_.gate_up, (&share)[1].expert, gate_up_panels_).panels
               : panel_of(matrix, panel + count);
      run_gated(band.patch(matrix, space.held(), panel, count, next, space.room), matrix.bias,
                op_.gate, op_.down.inputs, [&](int r) { return inner_row(share, r); });
    });
  }

  // Puts those rows on their grids, in place.
  void hold_inner() const {
    const int together = int64_t(sorted_) * op_.down.inputs <= 16384 ? max(count_, 1) : 1;
    pool_.run(ceil_div(count_, together), [&](int task, int thread) {
      bf16* buffer = Workspace::of(pool_, thread).buffer(held_bytes_);
      for (int s = task * together; s < (task + 1) * together; ++s)
        for (int r = 0; r < shares_[s].inner.height; ++r)
          shares_[s].inner.hold(r, inner_row(shares_[s], r), false, op_.down,
                                inner_ + shares_[s].inner_at, buffer);
    });
  }

  // A task owns some columns of the sums, and takes them through every expert.
  void down() const {
    const int outputs = op_.gate_up.inputs, units = ceil_div(down_panels_, kTilePanels);
    const int tasks = min(units, 4 * pool_.threads());
    const auto border = [&](int task) {
      return min(task * units / tasks * kTilePanels, down_panels_);
    };
    pool_.read_ahead(panel_of(op_.down, op_.count * down_panels_));
    pool_.run(tasks, [&](int task, int thread) {
      const int begin = border(task), end = border(task + 1);
      for (int r = 0; !op_.adding && r < op_.rows; ++r)
        __builtin_memset(op_.sums + size_t(r) * (outputs + kTail) + begin * kPanel, 0,
                         (min(end * kPanel, outputs) - begin * kPanel) * sizeof(int64_t));
      for (int s = 0; s < count_; ++s) {
        const bool last = s + 1 == count_;
        const Matrix after = of_expert(op_.down, shares_[last ? 0 : s + 1].expert, down_panels_);
        add_down(shares_[s], begin, end, panel_of(after, last ? end : begin),
                 Workspace::of(pool_, thread).room);
      }
    });
  }

 private:
  // Which of the experts that are held a choice is, or -1.
  int held(int choice) const {
    const int id = op_.experts[choice];
    return id >= op_.first && id - op_.first < op_.count ? id - op_.first : -1;
  }

  template <class Visit>
  void for_shares(const Context& context, const int* counts, Visit visit) const {
    size_t inner_at = 0;
    for (int expert = 0, row = 0, task = 0; expert < op_.count; row += counts[expert++]) {
      const int rows = counts[expert];
      if (!rows) continue;
      const Multiplier* first = context.multiplier_for(rows, op_.gate_up.coding);
      const Multiplier* second = context.multiplier_for(rows, op_.down.coding);
      const int most = band_rows(rows, op_.gate_up.inputs, first);
      for (int at = 0; at < rows; at += most) {
        const int height = min(most, rows - at);
        const Band outer(row + at, height, first, op_.gate_up);
        const Share share{expert,
                          outer,
                          Band(row + at, height, second, op_.down),
                          inner_at,
                          max(outer.panels_together(op_.gate_up), 2),
                          task};
        visit(share);
        inner_at += share.inner.bytes, task += ceil_div(gate_up_panels_, share.together);
      }
    }
  }

  const Share& share_of(int task) const {
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (shares_[middle].first_task <= task ? low : high) = middle;
    }
    return shares_[low];
  }

  static Matrix of_expert(Matrix all, int expert, int panels) {
    all.panels = panel_of(all, expert * panels);
    if (all.bias) all.bias += size_t(expert) * panels * kPanel;
    return all;
  }

  bf16* inner_row(const Share& share, int r) const {
    return share.inner.start_of(r, inner_ + share.inner_at);
  }

  void add_down(const Share& share, int begin, int end, const uint32_t* after, Room& room) const {
    const Matrix matrix = of_expert(op_.down, share.expert, down_panels_);
    const Band& band = share.inner;
    const int outputs = op_.gate_up.inputs, together = band.panels_together(matrix);
    for (int panel = begin; panel < end; panel += together) {
      const int count = min(together, end - panel);
      const Patch patch =
          band.patch(matrix, inner_ + share.inner_at, panel, count,
                     panel + count < end ? panel_of(matrix, panel + count) : after, room);
      const auto sums_of = [&](int r) {
        return op_.sums + size_t(rows_[band.row + r]) * (outputs + kTail);
      };
      const auto weigh = [&](int slice) {
        if (matrix.bias && slice == 0) add_bias(patch, matrix.bias);
        const int width = patch.width;
        float* at = room.results;
        for (int r = 0; r < band.height; ++r) {
          const Floats weight = splat(weights_[band.row + r]);
          for (const float* stop = at + width; at != stop; at += kLanes)
            store(at, load<Floats>(at) * weight);
        }
      };
      sum_slices<true>(patch, 2, op_.borders, op_.slices, outputs, sums_of, weigh);
    }
  }

  const ExpertSums& op_;
  Pool& pool_;
  const int gate_up_panels_, down_panels_;  // Of one expert.
  int count_ = 0, tasks_ = 0, sorted_ = 0;
  size_t held_bytes_ = 0;
  Share* shares_;
  int32_t* rows_;  // Of each sorted choice, as are the weights.
  float* weights_;
  char* inner_;
};

void expert_sums(const Context& context, const ExpertSums& op) {
  if (!op.adding) start_tails(op.sums, op.rows, op.gate_up.inputs, op.flags);
  const Mixture mixture(context, op);
  mixture.gate_and_up();
  mixture.hold_inner();
  mixture.down();
}

}  // namespace
}  // namespace lockstep
