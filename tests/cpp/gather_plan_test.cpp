#include "layout/gather_plan.h"

#include <gtest/gtest.h>

#include "layout/errors.h"

namespace anyshard {
namespace {

GatherPlan plan_of(const std::vector<Shape>& shapes, int64_t dim) {
  std::vector<const Shape*> pointers;
  for (const Shape& shape : shapes) pointers.push_back(&shape);
  return plan_gather(pointers, dim, "all_gather");
}

std::string error_of(const std::vector<Shape>& shapes, int64_t dim) {
  try {
    plan_of(shapes, dim);
  } catch (const MismatchError& error) {
    return error.what();
  }
  return "";
}

TEST(GatherPlan, JoinsAlongAMiddleDimension) {
  const GatherPlan plan = plan_of({{2, 3, 4}, {2, 0, 4}, {2, 1, 4}}, -2);
  EXPECT_EQ(plan.shape, (Shape{2, 4, 4}));
  EXPECT_EQ(plan.offsets, (Sizes{0, 12, 12}));
  EXPECT_EQ((Sizes{plan.step(0), plan.step(1), plan.step(2)}), (Sizes{12, 0, 4}));
  EXPECT_EQ(plan.interval, 16);
  EXPECT_EQ(plan.outer, 2);
}

TEST(GatherPlan, HandlesZeroLengths) {
  EXPECT_EQ(plan_of({{0, 3}, {0, 3}}, 0).shape, (Shape{0, 3}));
  const GatherPlan plan = plan_of({{0, 3}, {0, 2}}, 1);
  EXPECT_EQ(plan.shape, (Shape{0, 5}));
  EXPECT_EQ(plan.piece(1, 2, 4).size(), 0);
}

TEST(GatherPlan, ARankWithNoPieceHasLengthZero) {
  const Shape shape{2, 5};
  const std::vector<const Shape*> shapes{nullptr, &shape};
  EXPECT_EQ(plan_gather(shapes, 1, "gather").sizes, (Sizes{0, 5}));
}

TEST(GatherPlan, RejectsShapesThatDoNotJoin) {
  EXPECT_EQ(error_of({{2, 8}, {3, 6}, {1, 8}}, 0),
            "all_gather along dim 0 needs the other dimensions to agree, but dim 1 is 8 on ranks 0 "
            "and 2, and 6 on rank 1. For tensors of unrelated shapes, use all_gather_list.");
  EXPECT_NE(error_of({{2, 8}, {2}}, 0).find("2 on rank 0, and 1 on rank 1"), std::string::npos);
  EXPECT_THROW(plan_of({{2}, {2}}, 1), std::out_of_range);
  EXPECT_THROW(plan_of({{INT64_MAX}, {1}}, 0), std::invalid_argument);
}

TEST(GatherPlan, MergesARanksAdjacentRuns) {
  const GatherPlan plan = plan_runs(Shape{0}, 0, {2, 0, 1, 4, 3, 0});
  const Blocks blocks = plan.piece(0, 2, 1);
  EXPECT_EQ(blocks.first.length, 3);
  ASSERT_EQ(blocks.more.size(), 1);
  EXPECT_EQ(blocks.more[0].offset, 7);
  EXPECT_TRUE(plan.piece(1, 2, 1).contiguous());
}

TEST(Shape, ChunksAsTorchDoes) {
  EXPECT_EQ(chunk_sizes(10, 4), (Sizes{3, 3, 3, 1}));
  EXPECT_EQ(chunk_sizes(5, 4), (Sizes{2, 2, 1, 0}));
  EXPECT_EQ(chunk_sizes(0, 2), (Sizes{0, 0}));
}

}  // namespace
}  // namespace anyshard
