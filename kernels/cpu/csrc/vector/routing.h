// Chooses each row's experts, and gives them their weights.
#pragma once

#include "rowwise.h"

namespace lockstep {
namespace {

// The halving tree, in place. `x` has room for a power of two.
inline float tree_sum(float* x, int count) {
  int size = 1;
  while (size < count) size *= 2;
  for (int i = count; i < size; ++i) x[i] = 0;
  while (size /= 2)
    for (int i = 0; i < size; ++i) x[i] += x[i + size];
  return x[0];
}

// Best first, and of equal ones the lower id. Each that is taken becomes minus infinity.
inline void take_best(float* merits, int count, int wanted, int32_t* ids) {
  for (int nth = 0; nth < wanted; ++nth) {
    int best = 0;
    float top = merits[0];
    for (int i = 1; i < count; ++i)
      if (merits[i] > top) top = merits[i], best = i;
    ids[nth] = best, merits[best] = -kInfinity;
  }
}

// A group counts as the sum of its two best experts.
inline void keep_best_groups(const Router& router, float* merits) {
  const int size = router.experts / router.groups;
  float of_groups[kMostExperts], all[kMostExperts];
  int32_t ids[kMostExperts];
  __builtin_memcpy(all, merits, router.experts * sizeof(float));
  for (int g = 0; g < router.groups; ++g) {
    take_best(merits + g * size, size, 2, ids);
    of_groups[g] = all[g * size + ids[0]] + all[g * size + ids[1]];
  }
  take_best(of_groups, router.groups, router.kept_groups, ids);
  for (int i = 0; i < router.experts; ++i) merits[i] = -kInfinity;
  for (int nth = 0; nth < router.kept_groups; ++nth)
    __builtin_memcpy(merits + ids[nth] * size, all + ids[nth] * size, size * sizeof(float));
}

// `merits` starts as the row's logits, all finite.
inline void route_row(const Route& op, float* merits, int32_t* ids, float* weights) {
  const Router& router = op.router;
  const int count = router.experts, chosen = router.chosen;
  if (router.shared != Shared::kNone) {
    ids[chosen] = count;
    weights[chosen] = router.shared == Shared::kGated ? sigmoid(splat(merits[count]))[0] : 1;
  }
  float scores[kMostExperts], top = merits[0];
  for (int i = 1; i < count; ++i) top = merits[i] > top ? merits[i] : top;
  for (int i = 0; i < count; i += kLanes) {
    const Floats logits = load<Floats>(merits + i, count - i);
    store(scores + i, router.sigmoid ? sigmoid(logits) : exp(logits - top));
  }
  if (router.sigmoid) {
    for (int i = 0; i < count; ++i) merits[i] = scores[i] + (op.correction ? op.correction[i] : 0);
    if (router.groups > 1) keep_best_groups(router, merits);
  }
  take_best(merits, count, chosen, ids);
  for (int nth = 0; nth < chosen; ++nth) weights[nth] = scores[ids[nth]];
  float total = 1;
  if (router.renormalised) {
    for (int i = 0; i < count; ++i) scores[i] = 0;
    for (int nth = 0; nth < chosen; ++nth) scores[ids[nth]] = weights[nth];
    total = tree_sum(scores, count) + 1e-20f;
  } else if (!router.sigmoid) {
    total = tree_sum(scores, count);
  }
  for (int nth = 0; nth < chosen; ++nth) weights[nth] = weights[nth] / total * router.scale;
  for (int nth = 0; op.factors && nth < chosen; ++nth) weights[nth] *= op.factors[ids[nth]];
}

void route(const Context& context, const Route& op) {
  const int width = op.router.experts + (op.router.shared == Shared::kGated);
  const int choices = op.router.chosen + (op.router.shared != Shared::kNone);
  for_rows(context.pool, op.rows, width * choices, [&](size_t row, float* merits) {
    const float* logits = op.logits + row * width;
    bool bad = false;
    for (int i = 0; i < width; ++i) bad |= !(__builtin_fabsf(logits[i]) < kInfinity);
    for (int i = 0; i < width; ++i) merits[i] = bad ? 0 : logits[i];
    op.flags[row] |= bad;
    route_row(op, merits, op.experts + row * choices, op.weights + row * choices);
  });
}

}  // namespace
}  // namespace lockstep
