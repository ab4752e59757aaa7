// PRODUCT computes any contraction or convolution of ELEMENTs as a batch of matrix products.
// With GEMM, the name of a CBLAS function, a BLAS multiplies. Otherwise the kernel below does.
//
// The rows, the columns and the depth of a product are each a nest of loops. So the element (i, k)
// of a matrix is at data[rows[i] + depth[k]], with two tables of offsets. That also describes the
// overlapping windows of a convolution, which are copied out one block at a time.
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

void *mesh_allocate(size_t size);
void mesh_release(void *address);

#ifdef POLL
long POLL(void); // Lets MPI move data, and says whether it has more to move.
#else
#define POLL() 0
#endif

// A poll may move no more than one packet, so the polls keep pace with the work between them.
static void make_progress(long multiplications) {
  enum { MULTIPLICATIONS_PER_POLL = 1 << 20, MOST_POLLS = 128 };
  for (int polls = 0; polls < MOST_POLLS && multiplications > 0 && POLL(); polls++)
    multiplications -= MULTIPLICATIONS_PER_POLL;
}

typedef ELEMENT Element;
typedef struct { long size, steps[2]; } Loop; // How far a trip moves in either operand.

// One side of a matrix.
typedef struct {
  long size, *offsets;
  long run, step; // The offsets come in runs of this length, with this step within a run.
} Side;

// The right operand is held as its transpose, so that both have their depth second.
typedef struct {
  const Element *data;
  Side outer, depth;
} Matrix;

static long least(long a, long b) { return a < b ? a : b; }

static Side side_of(const Loop *loops, long count, int operand) {
  Side side = {.size = 1, .run = 1, .step = 1};
  for (long i = 0; i < count; i++) side.size *= loops[i].size;
  side.offsets = mesh_allocate((side.size + 1) * sizeof(long));
  side.offsets[0] = 0;
  long filled = 1;
  for (long i = count - 1; i >= 0 && side.size; i--) {
    long step = loops[i].steps[operand];
    if (filled == 1 && loops[i].size > 1) side.step = step;
    if (filled == side.run && step == side.run * side.step) side.run *= loops[i].size;
    for (long n = filled; n < filled * loops[i].size; n++)
      side.offsets[n] = side.offsets[n - filled] + step;
    filled *= loops[i].size;
  }
  return side;
}

// Copies `count` elements along `side`, from its element `first` on.
static inline void gather(Element *restrict to, const Element *restrict from, const Side *side,
                          long first, long count) {
  if (side->step != 1 || side->run < 8) {
    for (long i = 0; i < count; i++) to[i] = from[side->offsets[first + i]];
    return;
  }
  long length = side->run - first % side->run;
  for (long i = 0; i < count; i += length, length = side->run)
    memcpy(to + i, from + side->offsets[first + i], least(length, count - i) * sizeof *to);
}

#ifdef GEMM

enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112, BLOCK = 512 };
void GEMM(int order, int left_form, int right_form, int rows, int columns, int depth, Element alpha,
          const Element *left, int left_pitch, const Element *right, int right_pitch, Element beta,
          Element *result, int result_pitch);

typedef struct {
  const Element *data;
  long pitch;
  int is_depth_last;
} Block;

static int is_row_major(const Side *major, const Side *minor) {
  int has_even_steps = major->run == major->size && minor->run == minor->size;
  return has_even_steps && minor->step == 1 && major->step >= minor->size &&
         major->step <= INT_MAX && major->size <= INT_MAX;
}

static int suits_blas(const Matrix *m) {
  return is_row_major(&m->outer, &m->depth) || is_row_major(&m->depth, &m->outer);
}

// In place if a BLAS can read it there, and otherwise copied into `room`.
static Block block_of(const Matrix *m, long first, long count, long k, long depth, Element *room) {
  const Element *start = m->data + m->outer.offsets[first] + m->depth.offsets[k];
  if (is_row_major(&m->outer, &m->depth)) return (Block){start, m->outer.step, 1};
  if (is_row_major(&m->depth, &m->outer)) return (Block){start, m->depth.step, 0};
  long outer_run = m->outer.step == 1 ? m->outer.run : 0;
  long depth_run = m->depth.step == 1 ? m->depth.run : 0;
  if (depth_run > outer_run) {
    for (long i = 0; i < count; i++)
      gather(room + i * depth, m->data + m->outer.offsets[first + i], &m->depth, k, depth);
    return (Block){room, depth, 1};
  }
  for (long i = 0; i < depth; i++)
    gather(room + i * count, m->data + m->depth.offsets[k + i], &m->outer, first, count);
  return (Block){room, count, 0};
}

static void multiply(const Matrix *left, const Matrix *right, Element *result) {
  long rows = left->outer.size, columns = right->outer.size, depth = left->depth.size;
  int is_polling = POLL() != 0; // Then no call may take long.
  int is_left_whole = !is_polling && suits_blas(left);
  int is_right_whole = !is_polling && suits_blas(right);
  long most_rows = columns > INT_MAX ? 1 : is_left_whole ? rows : BLOCK;
  long most_columns = is_right_whole ? columns : BLOCK;
  long most_depth = is_left_whole && is_right_whole ? depth : BLOCK;
  Element *room = mesh_allocate(2 * BLOCK * BLOCK * sizeof *room);
  for (long j = 0; j < columns; j += most_columns)
    for (long k = 0; k < depth; k += most_depth) {
      long n = least(most_columns, columns - j), d = least(most_depth, depth - k);
      Block b = block_of(right, j, n, k, d, room);
      for (long i = 0; i < rows; i += most_rows) {
        long m = least(most_rows, rows - i);
        Block a = block_of(left, i, m, k, d, room + BLOCK * BLOCK);
        GEMM(ROW_MAJOR, a.is_depth_last ? AS_IT_IS : TRANSPOSED,
             b.is_depth_last ? TRANSPOSED : AS_IT_IS, m, n, d, 1, a.data, a.pitch, b.data, b.pitch,
             k > 0, result + i * columns + j, least(columns, INT_MAX));
        make_progress(m * n * d);
      }
    }
  mesh_release(room);
}

#else

// Goto's method: both operands are packed into panels that stay in the caches, and a tile of
// ROWS x COLUMNS results stays in registers.
typedef Element Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(1), may_alias));
enum { LANES = sizeof(Vector) / sizeof(Element), ROWS = 6, COLUMNS = 2 * LANES };
enum { MOST_DEPTH = 256, MOST_ROWS = 170 * ROWS, MOST_COLUMNS = 16 * COLUMNS, CACHE_LINE = 64 };

// Into panels of `width`. The last one is filled up with copies.
static inline void pack(Element *restrict to, const Matrix *m, long first, long count, long k,
                        long depth, long width) {
  for (long panel = 0; panel < count; panel += width) {
    long offsets[ROWS + COLUMNS];
    int is_contiguous = 1;
    for (long i = 0; i < width; i++) {
      offsets[i] = m->outer.offsets[first + least(panel + i, count - 1)];
      is_contiguous &= offsets[i] == offsets[0] + i;
    }
    for (long d = 0; d < depth; d++, to += width) {
      const Element *from = m->data + m->depth.offsets[k + d];
      if (is_contiguous)
        memcpy(to, from + offsets[0], width * sizeof *to);
      else
        _Pragma("GCC unroll 16") for (long i = 0; i < width; i++) to[i] = from[offsets[i]];
    }
  }
}

__attribute__((noinline)) // It needs every register.
static void add_tile(const Element *left, const Vector *right, long depth, Element *result,
                     long pitch, long rows, long columns) {
  Vector sums[ROWS][2] = {0};
  for (long k = 0; k < depth; k++, left += ROWS, right += 2)
    _Pragma("GCC unroll 6") for (int i = 0; i < ROWS; i++) {
      sums[i][0] += left[i] * right[0];
      sums[i][1] += left[i] * right[1];
    }
  _Pragma("GCC unroll 6") for (int i = 0; i < ROWS; i++, result += pitch) {
    Vector row[] = {sums[i][0], sums[i][1]};
    if (i < rows && columns == COLUMNS) {
      ((Vector *)result)[0] += row[0];
      ((Vector *)result)[1] += row[1];
    } else if (i < rows) {
      for (long j = 0; j < columns; j++) result[j] += row[j / LANES][j % LANES];
    }
  }
}

static void multiply(const Matrix *left, const Matrix *right, Element *result) {
  long rows = left->outer.size, columns = right->outer.size, depth = left->depth.size;
  char *room = mesh_allocate((MOST_ROWS + MOST_COLUMNS) * MOST_DEPTH * sizeof *result + CACHE_LINE);
  Element *b = (Element *)(room + -(uintptr_t)room % CACHE_LINE), *a = b + MOST_COLUMNS * MOST_DEPTH;
  memset(result, 0, rows * columns * sizeof *result);
  for (long row = 0; row < rows; row += MOST_ROWS)
    for (long k = 0; k < depth; k += MOST_DEPTH) {
      long m = least(MOST_ROWS, rows - row), d = least(MOST_DEPTH, depth - k);
      pack(a, left, row, m, k, d, ROWS);
      for (long column = 0; column < columns; column += MOST_COLUMNS) {
        long n = least(MOST_COLUMNS, columns - column);
        pack(b, right, column, n, k, d, COLUMNS);
        for (long i = 0; i < m; i += ROWS)
          for (long j = 0; j < n; j += COLUMNS)
            add_tile(a + i * d, (Vector *)(b + j * d), d, result + (row + i) * columns + column + j,
                     columns, m - i, least(COLUMNS, n - j));
        make_progress(m * n * d);
      }
    }
  mesh_release(room);
}

#endif

// `table` has the batch, the rows, the columns and the depth, each as a count and that many Loops.
// The result is dense, in the order of the first three.
__attribute__((weak)) void PRODUCT(const Element *left, const Element *right, Element *result,
                                   const long *table) {
  enum { BATCH_LOOPS, ROW_LOOPS, COLUMN_LOOPS, DEPTH_LOOPS, GROUPS };
  Side sides[GROUPS][2];
  for (int group = 0; group < GROUPS; group++) {
    long count = *table++;
    for (int operand = 0; operand < 2; operand++)
      sides[group][operand] = side_of((const Loop *)table, count, operand);
    table += count * sizeof(Loop) / sizeof *table;
  }
  const Side *batch = sides[BATCH_LOOPS];
  Matrix a = {left, sides[ROW_LOOPS][0], sides[DEPTH_LOOPS][0]};
  Matrix b = {right, sides[COLUMN_LOOPS][1], sides[DEPTH_LOOPS][1]};
  long size = a.outer.size * b.outer.size;
  for (long n = 0; n < batch->size && size; n++, result += size) {
    a.data = left + batch[0].offsets[n];
    b.data = right + batch[1].offsets[n];
    if (a.depth.size)
      multiply(&a, &b, result);
    else
      memset(result, 0, size * sizeof *result);
  }
  for (int group = 0; group < GROUPS; group++)
    for (int operand = 0; operand < 2; operand++) mesh_release(sides[group][operand].offsets);
}
