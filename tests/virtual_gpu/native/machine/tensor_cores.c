/* Tensor cores. In every fragment, lanes go by fours: lane / 4 picks a row or a column, and
   lane % 4 the place in it. The PTX manual draws the layouts. */
#include "tensor_cores.h"

#include <string.h>

#include "formats.h"

enum { ROWS = 16, MOST_COLUMNS = 256, MOST_DEPTH = 32 };

/* The operands are gathered as codes, row by row with no gaps, and then decoded. Doubles hold each
   product of two elements exactly. */
static u32 left_codes[ROWS * MOST_DEPTH], right_codes[MOST_DEPTH * MOST_COLUMNS];
static double left_values[ROWS * MOST_DEPTH];
static double right_values[MOST_DEPTH * MOST_COLUMNS] __attribute__((aligned(64)));
static double sums[ROWS * MOST_COLUMNS] __attribute__((aligned(64)));

static int sum_registers(const Product *product) { return product->columns / 2; }

static int left_registers(const Product *product) {
  return ROWS * product->depth * product->element_bits / 32 / LANES;
}

/* Calls `function` with the elements' width as a constant, which lets its loops be unrolled. */
#define WITH_WIDTH(product, function, ...)                     \
  ((product)->element_bits == 8    ? function(8, __VA_ARGS__)  \
   : (product)->element_bits == 16 ? function(16, __VA_ARGS__) \
                                   : function(32, __VA_ARGS__))

/* A code may have its neighbours in its high bits, which decoding ignores. */
INLINE void left_from_registers(int bits, Warp *warp, const s32 *operands, const Product *product) {
  int packed = 32 / bits;
  int depth = product->depth;
  for (int index = 0; index < left_registers(product); index++) {
    const u64 *fragment = OPERAND(index);
    u32 *corner = left_codes + index % 2 * 8 * depth + index / 2 * 4 * packed;
    for (int row = 0; row < 8; row++)
      for (int k = 0; k < 4 * packed; k++)
        corner[row * depth + k] = fragment[row * 4 + k / packed] >> k % packed * bits;
  }
}

/* Only mma does this, and it has 8 columns. */
INLINE void right_from_registers(int bits, Warp *warp, const s32 *operands, int register_count) {
  int packed = 32 / bits;
  for (int index = 0; index < register_count; index++) {
    const u64 *fragment = OPERAND(index);
    u32 *corner = right_codes + index * 4 * packed * 8;
    for (int k = 0; k < 4 * packed; k++)
      for (int column = 0; column < 8; column++)
        corner[k * 8 + column] = fragment[column * 4 + k / packed] >> k % packed * bits;
  }
}

/* A wgmma operand in shared memory, from its matrix descriptor. A line is a row of the left operand
   or a column of the right one. Sizes are in bytes. */
typedef struct {
  u32 start, leading, stride;
  int swizzled;
  u32 span; /* Of the swizzle's pattern: 32, 64 or 128, and 16 with none. */
} Layout;

static Layout layout_of(u64 descriptor) {
  u32 mode = descriptor >> 62;
  return (Layout){
      .start = (descriptor & 0x3FFF) << 4,
      .leading = (descriptor >> 16 & 0x3FFF) << 4,
      .stride = (descriptor >> 32 & 0x3FFF) << 4,
      .swizzled = mode != 0,
      .span = mode ? 256 >> mode : 16,
  };
}

INLINE const u8 *chunk_at(Layout layout, u32 offset) {
  u32 address = layout.start + offset;
  u32 swizzle = (address >> 7 & (layout.span / 16 - 1)) << 4;
  return shared_at(address ^ swizzle, 16);
}

/* The 16 bytes that run along K, from `k_byte` of a line. */
INLINE const u8 *chunk_along_k(Layout layout, u32 line, u32 k_byte) {
  u32 to_line = line / 8 * layout.stride + line % 8 * layout.span;
  return chunk_at(layout, to_line + (layout.swizzled ? k_byte : k_byte / 16 * layout.leading));
}

/* The 16 bytes that run across lines, from `line_byte` at one K. */
INLINE const u8 *chunk_across_lines(Layout layout, u32 line_byte, u32 k) {
  u32 span_step = layout.swizzled ? layout.leading : layout.stride;
  u32 k_step = layout.swizzled ? layout.stride : layout.leading;
  u32 to_line = line_byte / layout.span * span_step + line_byte % layout.span;
  return chunk_at(layout, to_line + k / 8 * k_step + k % 8 * layout.span);
}

INLINE void unpack_chunk(int bytes, const u8 *chunk, u32 *codes, int step) {
  for (int element = 0; element < 16 / bytes; element++) {
    u32 code = 0;
    memcpy(&code, chunk + element * bytes, bytes);
    codes[element * step] = code;
  }
}

/* The part of an operand that one warp needs, and where each of its elements goes. */
typedef struct {
  int first_line, lines, depth;
  u32 *codes;
  int line_step, k_step;
} Tile;

INLINE void tile_from_shared(int bits, Tile tile, u64 descriptor, enum Source source) {
  Layout layout = layout_of(descriptor);
  int bytes = bits / 8;
  int per_chunk = 16 / bytes;
  int transposed = source == SHARED_TRANSPOSED;
  for (int line = 0; line < tile.lines; line += transposed ? per_chunk : 1) {
    for (int k = 0; k < tile.depth; k += transposed ? 1 : per_chunk) {
      u32 *codes = tile.codes + line * tile.line_step + k * tile.k_step;
      u32 at = tile.first_line + line;
      if (transposed) {
        unpack_chunk(bytes, chunk_across_lines(layout, at * bytes, k), codes, tile.line_step);
      } else {
        unpack_chunk(bytes, chunk_along_k(layout, at, k * bytes), codes, tile.k_step);
      }
    }
  }
}

static void decode(enum Format format, const u32 *codes, double *values, int count) {
#define DECODE_WITH(as_format) \
  for (int each = 0; each < count; each++) values[each] = as_format(codes[each])
  switch (format) {
    case F16: DECODE_WITH(as_f16); break;
    case BF16: DECODE_WITH(as_bf16); break;
    case TF32: DECODE_WITH(as_tf32); break;
    case E4M3: DECODE_WITH(as_e4m3); break;
    case E5M2: DECODE_WITH(as_e5m2); break;
  }
#undef DECODE_WITH
}

/* Each two of a lane's sum registers are neighbours in a row. This is where lane 0 has them. */
INLINE double *corner_of_pair(int index, int columns) {
  return sums + index / 2 % 2 * 8 * columns + index / 4 * 8;
}

static void sums_from_registers(Warp *warp, const s32 *operands, const Product *product) {
  int columns = product->columns;
  for (int index = 0; index < sum_registers(product); index += 2) {
    const u64 *even = OPERAND(index), *odd = OPERAND(index + 1);
    for (int row = 0; row < 8; row++) {
      double *restrict eight = corner_of_pair(index, columns) + row * columns;
      for (int place = 0; place < 4; place++) {
        eight[2 * place] = as_f32(even[row * 4 + place]);
        eight[2 * place + 1] = as_f32(odd[row * 4 + place]);
      }
    }
  }
}

static void sums_to_registers(Warp *warp, const s32 *operands, const Product *product) {
  int columns = product->columns;
  for (int index = 0; index < sum_registers(product); index += 2) {
    u64 *restrict even = OPERAND(index), *restrict odd = OPERAND(index + 1);
    u32 bits[2 * LANES];
    for (int row = 0; row < 8; row++) {
      const double *eight = corner_of_pair(index, columns) + row * columns;
      for (int column = 0; column < 8; column++) bits[row * 8 + column] = of_f32(eight[column]);
    }
    EACH_LANE {
      even[lane] = bits[2 * lane];
      odd[lane] = bits[2 * lane + 1];
    }
  }
}

typedef double FourDoubles __attribute__((vector_size(32), may_alias));
typedef u64 FourWords __attribute__((vector_size(32)));

/* Adds one block of K to 8 x 4 of the sums, which fit in the host's vector registers. */
INLINE void add_block(const Product *product, int first_row, int column, int first_k) {
  int columns = product->columns;
  double *corner = sums + first_row * columns + column;
  FourDoubles totals[8];
  for (int row = 0; row < 8; row++) totals[row] = *(FourDoubles *)(corner + row * columns);
  for (int k = first_k; k < first_k + product->block; k++) {
    FourDoubles right = *(FourDoubles *)(right_values + k * columns + column);
    for (int row = 0; row < 8; row++)
      totals[row] += left_values[(first_row + row) * product->depth + k] * right;
  }
  u64 kept = ~0ul << (52 - product->kept_bits);
  for (int row = 0; row < 8; row++)
    *(FourDoubles *)(corner + row * columns) = (FourDoubles)((FourWords)totals[row] & kept);
}

static void multiply_codes(Product product) {
  decode(product.left_format, left_codes, left_values, ROWS * product.depth);
  decode(product.right_format, right_codes, right_values, product.depth * product.columns);
  for (int k = 0; k < product.depth; k += product.block)
    for (int row = 0; row < ROWS; row += 8)
      for (int column = 0; column < product.columns; column += 4)
        add_block(&product, row, column, k);
  count_flops(2 * ROWS * product.columns * product.depth);
}

void mma(Warp *warp, const s32 *operands, const Product *product) {
  int right_registers = left_registers(product) / 2;
  const s32 *left = operands + sum_registers(product);
  const s32 *right = left + left_registers(product);
  WITH_WIDTH(product, left_from_registers, warp, left, product);
  WITH_WIDTH(product, right_from_registers, warp, right, right_registers);
  sums_from_registers(warp, right + right_registers, product);
  multiply_codes(*product);
  sums_to_registers(warp, operands, product);
}

/* Each of a group's four warps does its own 16 rows, at once. */
void wgmma(Warp *warp, const s32 *operands, const Product *product, enum Source left,
           enum Source right) {
  int columns = product->columns, depth = product->depth;
  int next = sum_registers(product);
  if (left == REGISTERS) {
    WITH_WIDTH(product, left_from_registers, warp, operands + next, product);
    next += left_registers(product);
  } else {
    Tile rows = {warp->index % 4 * ROWS, ROWS, depth, left_codes, .line_step = depth, .k_step = 1};
    WITH_WIDTH(product, tile_from_shared, rows, OPERAND(next)[0], left);
    next++;
  }
  Tile all = {0, columns, depth, right_codes, .line_step = 1, .k_step = columns};
  WITH_WIDTH(product, tile_from_shared, all, OPERAND(next)[0], right);

  int accumulates = OPERAND(next + 1)[0] & 1;
  if (accumulates) {
    sums_from_registers(warp, operands, product);
  } else {
    memset(sums, 0, ROWS * columns * sizeof *sums);
  }
  multiply_codes(*product);
  sums_to_registers(warp, operands, product);
}

/* Lane 8 * m + r gives the address of row r of matrix m. */
static void find_rows(u16 *rows[LANES], Warp *warp, const s32 *operands, int count) {
  for (int lane = 0; lane < 8 * count; lane++) rows[lane] = shared_at(ADDRESS(0), 16);
}

/* The element that a lane keeps in the low or the high half of its register. */
INLINE u16 *element_of(u16 *const rows[8], int lane, int half, int transposed) {
  int line = lane / 4;
  int place = lane % 4 * 2 + half;
  return transposed ? &rows[place][line] : &rows[line][place];
}

void load_matrices(Warp *warp, const s32 *operands, int count, int transposed) {
  u16 *rows[LANES];
  find_rows(rows, warp, operands + count, count);
  for (int matrix = 0; matrix < count; matrix++) {
    u64 *restrict fragment = OPERAND(matrix);
#pragma GCC unroll 32
    EACH_LANE {
      u32 low = *element_of(rows + 8 * matrix, lane, 0, transposed);
      u32 high = *element_of(rows + 8 * matrix, lane, 1, transposed);
      fragment[lane] = high << 16 | low;
    }
  }
}

void store_matrices(Warp *warp, const s32 *operands, int count, int transposed) {
  u16 *rows[LANES];
  find_rows(rows, warp, operands, count);
  for (int matrix = 0; matrix < count; matrix++) {
    const u64 *fragment = OPERAND(2 + matrix);
    EACH_LANE {
      *element_of(rows + 8 * matrix, lane, 0, transposed) = fragment[lane];
      *element_of(rows + 8 * matrix, lane, 1, transposed) = fragment[lane] >> 16;
    }
  }
}
