/* Tensor cores, and the instructions that move their fragments. Each takes its operands in PTX's
   order, with a vector's registers one after another. */
#pragma once
#include "warp.h"

enum Format { F16, BF16, TF32, E4M3, E5M2 };

/* One warp's product: 16 x depth by depth x columns, summed in float32.

   As published measurements of real cards describe, a tensor core adds `block` products and the
   running sum at once, then cuts the result to `kept_bits`. So the bits depend on which values of K
   meet in an instruction and on the order of instructions, and on nothing else. */
typedef struct {
  enum Format left_format, right_format;
  int element_bits;
  int columns, depth;
  int block, kept_bits;
} Product;

/* Where a wgmma finds an operand. */
enum Source { REGISTERS, SHARED, SHARED_TRANSPOSED };

void mma(Warp *warp, const s32 *operands, const Product *product);
void wgmma(Warp *warp, const s32 *operands, const Product *product, enum Source left,
           enum Source right);

/* ldmatrix and stmatrix, of `count` matrices of 8 x 8 16-bit elements. */
void load_matrices(Warp *warp, const s32 *operands, int count, int transposed);
void store_matrices(Warp *warp, const s32 *operands, int count, int transposed);
