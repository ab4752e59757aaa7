// Lets the output of `convert-mesh-to-mpi{adapter=true}` run on any MPI from version 3 on.
// Compile it with that MPI's mpicc, and link it in.
//
// Each mesh_MPI_X takes the arguments of MPI_X in the standard ABI of MPI 5: handles are words,
// the predefined ones have fixed values, and counts are 64 bits wide.
#include <limits.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>

#ifndef MOST_COUNT
#define MOST_COUNT INT_MAX // Of one call. Tests lower it.
#endif

typedef intptr_t Handle;
typedef int64_t Count;
_Static_assert(sizeof(MPI_Request) <= sizeof(Handle), "a request must fit into a word");

// A failed assertion prints to stdout and aborts, which would drop a full buffer.
__attribute__((constructor)) static void flush_each_line(void) { setvbuf(stdout, NULL, _IOLBF, 0); }

// The caller ignores the status, and the communicator's error handler may return.
static int checked(int status) {
  if (status != MPI_SUCCESS) {
    char message[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(status, message, &length);
    fprintf(stderr, "%s\n", message);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return status;
}

static MPI_Comm comm_of(Handle comm) { return comm == 0x101 ? MPI_COMM_WORLD : (MPI_Comm)comm; }

static int rank_of(int rank) { return rank == -3 ? MPI_PROC_NULL : rank; }

static MPI_Datatype type_of(Handle type) {
  switch (type) {
  case 0x210: return MPI_FLOAT;
  case 0x212: return MPI_C_FLOAT_COMPLEX;
  case 0x214: return MPI_DOUBLE;
  case 0x216: return MPI_C_DOUBLE_COMPLEX;
  case 0x240: return MPI_INT8_T;
  case 0x247: return MPI_BYTE;
  case 0x248: return MPI_INT16_T;
  case 0x250: return MPI_INT32_T;
  case 0x258: return MPI_INT64_T;
  default: return (MPI_Datatype)type;
  }
}

static MPI_Op op_of(Handle op) {
  switch (op) {
  case 0x21: return MPI_SUM;
  case 0x22: return MPI_MIN;
  case 0x23: return MPI_MAX;
  case 0x24: return MPI_PROD;
  case 0x28: return MPI_BAND;
  case 0x29: return MPI_BOR;
  case 0x2a: return MPI_BXOR;
  default: return MPI_OP_NULL;
  }
}

static MPI_Aint extent_of(MPI_Datatype type) {
  MPI_Aint lower_bound, extent;
  MPI_Type_get_extent(type, &lower_bound, &extent);
  return extent;
}

// Large counts

// A row of `size` elements, of which it has `count` from `start` on. Any of these may be large.
static MPI_Datatype part_of_row(Count size, Count start, Count count, MPI_Datatype element) {
  MPI_Aint extent = extent_of(element);
  MPI_Datatype block, part, row;
  MPI_Type_contiguous(count < MOST_COUNT ? 1 : MOST_COUNT, element, &block);
  int lengths[] = {count / MOST_COUNT, count % MOST_COUNT};
  MPI_Aint offsets[] = {start * extent, (start + count - lengths[1]) * extent};
  checked(MPI_Type_create_struct(2, lengths, offsets, (MPI_Datatype[]){block, element}, &part));
  MPI_Type_create_resized(part, 0, size * extent, &row);
  MPI_Type_free(&block);
  MPI_Type_free(&part);
  return row;
}

// Elements under a count that fits an int: a large count becomes one element of a new type.
typedef struct {
  int count, is_new;
  MPI_Datatype type;
} Run;

static Run run_of(Count count, Handle type) {
  if (count <= MOST_COUNT) return (Run){count, 0, type_of(type)};
  Run run = {1, 1, part_of_row(count, 0, count, type_of(type))};
  MPI_Type_commit(&run.type);
  return run;
}

static int finish(Run run, int status) {
  if (run.is_new) MPI_Type_free(&run.type);
  return checked(status);
}

// Communicators and types

int mesh_MPI_Comm_size(Handle comm, int *size) { return checked(MPI_Comm_size(comm_of(comm), size)); }

int mesh_MPI_Comm_rank(Handle comm, int *rank) { return checked(MPI_Comm_rank(comm_of(comm), rank)); }

int mesh_MPI_Comm_group(Handle comm, Handle *result) {
  MPI_Group group;
  int status = MPI_Comm_group(comm_of(comm), &group);
  *result = (Handle)group;
  return checked(status);
}

int mesh_MPI_Group_incl(Handle whole, int count, const int *ranks, Handle *result) {
  MPI_Group group;
  int status = MPI_Group_incl((MPI_Group)whole, count, ranks, &group);
  *result = (Handle)group;
  return checked(status);
}

int mesh_MPI_Group_free(Handle *handle) {
  MPI_Group group = (MPI_Group)*handle;
  return checked(MPI_Group_free(&group));
}

int mesh_MPI_Comm_create_group(Handle whole, Handle group, int tag, Handle *result) {
  MPI_Comm comm;
  int status = MPI_Comm_create_group(comm_of(whole), (MPI_Group)group, tag, &comm);
  *result = (Handle)comm;
  return checked(status);
}

// The order is always C's.
int mesh_MPI_Type_create_subarray_c(int rank, const Count *sizes, const Count *counts,
                                    const Count *starts, int order, Handle element, Handle *result) {
  MPI_Datatype type;
  MPI_Type_dup(type_of(element), &type);
  for (int d = rank - 1; d >= 0; d--) {
    MPI_Datatype inner = type;
    type = part_of_row(sizes[d], starts[d], counts[d], inner);
    MPI_Type_free(&inner);
  }
  *result = (Handle)type;
  return MPI_SUCCESS;
}

int mesh_MPI_Type_commit(Handle *handle) {
  MPI_Datatype type = type_of(*handle);
  int status = MPI_Type_commit(&type);
  *handle = (Handle)type;
  return checked(status);
}

int mesh_MPI_Type_free(Handle *handle) {
  MPI_Datatype type = type_of(*handle);
  return checked(MPI_Type_free(&type));
}

// Collectives that move data. What is sent and what is received always have one count and type.

#define TWO_BUFFERS const void *in, Count count, Handle type, void *out, Count count_out, Handle type_out

int mesh_MPI_Allgather_c(TWO_BUFFERS, Handle comm) {
  Run r = run_of(count, type);
  return finish(r, MPI_Allgather(in, r.count, r.type, out, r.count, r.type, comm_of(comm)));
}

int mesh_MPI_Alltoall_c(TWO_BUFFERS, Handle comm) {
  Run r = run_of(count, type);
  return finish(r, MPI_Alltoall(in, r.count, r.type, out, r.count, r.type, comm_of(comm)));
}

int mesh_MPI_Gather_c(TWO_BUFFERS, int root, Handle comm) {
  Run r = run_of(count, type);
  return finish(r, MPI_Gather(in, r.count, r.type, out, r.count, r.type, root, comm_of(comm)));
}

int mesh_MPI_Scatter_c(TWO_BUFFERS, int root, Handle comm) {
  Run r = run_of(count, type);
  return finish(r, MPI_Scatter(in, r.count, r.type, out, r.count, r.type, root, comm_of(comm)));
}

int mesh_MPI_Bcast_c(void *data, Count count, Handle type, int root, Handle comm) {
  Run r = run_of(count, type);
  return finish(r, MPI_Bcast(data, r.count, r.type, root, comm_of(comm)));
}

// Reductions. MPI's own ops take no new types, so large ones go in rounds.

// With a negative `root`, all ranks get the result.
static int reduce(const char *in, char *out, Count count, Handle type, Handle op, int root,
                  Handle comm) {
  MPI_Aint extent = extent_of(type_of(type));
  for (Count done = 0; done < count; done += MOST_COUNT) {
    int length = count - done < MOST_COUNT ? count - done : MOST_COUNT;
    const char *from = in + done * extent;
    char *to = out + done * extent;
    if (root < 0)
      checked(MPI_Allreduce(from, to, length, type_of(type), op_of(op), comm_of(comm)));
    else
      checked(MPI_Reduce(from, to, length, type_of(type), op_of(op), root, comm_of(comm)));
  }
  return MPI_SUCCESS;
}

int mesh_MPI_Allreduce_c(const void *in, void *out, Count count, Handle type, Handle op,
                         Handle comm) {
  return reduce(in, out, count, type, op, -1, comm);
}

int mesh_MPI_Reduce_c(const void *in, void *out, Count count, Handle type, Handle op, int root,
                      Handle comm) {
  return reduce(in, out, count, type, op, root, comm);
}

int mesh_MPI_Reduce_scatter_block_c(const char *in, void *out, Count count, Handle type, Handle op,
                                    Handle comm) {
  int size;
  MPI_Comm_size(comm_of(comm), &size);
  if (count * size <= MOST_COUNT)
    return checked(MPI_Reduce_scatter_block(in, out, count, type_of(type), op_of(op), comm_of(comm)));
  for (int root = 0; root < size; root++)
    reduce(in + root * count * extent_of(type_of(type)), out, count, type, op, root, comm);
  return MPI_SUCCESS;
}

// Nonblocking collectives. A reduction that must go in rounds is complete when it returns.

int mesh_MPI_Iallgather_c(TWO_BUFFERS, Handle comm, MPI_Request *request) {
  Run r = run_of(count, type);
  return finish(r, MPI_Iallgather(in, r.count, r.type, out, r.count, r.type, comm_of(comm), request));
}

int mesh_MPI_Ialltoall_c(TWO_BUFFERS, Handle comm, MPI_Request *request) {
  Run r = run_of(count, type);
  return finish(r, MPI_Ialltoall(in, r.count, r.type, out, r.count, r.type, comm_of(comm), request));
}

#define REDUCTION const void *in, void *out, Count count, Handle type, Handle op, Handle comm

int mesh_MPI_Iallreduce_c(REDUCTION, MPI_Request *request) {
  *request = MPI_REQUEST_NULL;
  if (count > MOST_COUNT) return mesh_MPI_Allreduce_c(in, out, count, type, op, comm);
  return checked(MPI_Iallreduce(in, out, count, type_of(type), op_of(op), comm_of(comm), request));
}

int mesh_MPI_Ireduce_scatter_block_c(REDUCTION, MPI_Request *request) {
  int size;
  MPI_Comm_size(comm_of(comm), &size);
  *request = MPI_REQUEST_NULL;
  if (count * size > MOST_COUNT)
    return mesh_MPI_Reduce_scatter_block_c(in, out, count, type, op, comm);
  return checked(
      MPI_Ireduce_scatter_block(in, out, count, type_of(type), op_of(op), comm_of(comm), request));
}

// Messages. A status is always ignored.

#define MESSAGE void *data, Count count, Handle type, int peer, int tag, Handle comm

int mesh_MPI_Isend_c(MESSAGE, MPI_Request *request) {
  Run r = run_of(count, type);
  return finish(r, MPI_Isend(data, r.count, r.type, rank_of(peer), tag, comm_of(comm), request));
}

int mesh_MPI_Issend_c(MESSAGE, MPI_Request *request) {
  Run r = run_of(count, type);
  return finish(r, MPI_Issend(data, r.count, r.type, peer, tag, comm_of(comm), request));
}

int mesh_MPI_Irecv_c(MESSAGE, MPI_Request *request) {
  Run r = run_of(count, type);
  return finish(r, MPI_Irecv(data, r.count, r.type, rank_of(peer), tag, comm_of(comm), request));
}

int mesh_MPI_Recv_c(MESSAGE, void *status) {
  Run r = run_of(count, type);
  return finish(r, MPI_Recv(data, r.count, r.type, peer, tag, comm_of(comm), MPI_STATUS_IGNORE));
}

int mesh_MPI_Sendrecv_c(const void *in, Count count, Handle type, int to, int tag, void *out,
                        Count count_out, Handle type_out, int from, int tag_out, Handle comm,
                        void *status) {
  Run r = run_of(count, type);
  return finish(r, MPI_Sendrecv(in, r.count, r.type, rank_of(to), tag, out, r.count, r.type,
                                rank_of(from), tag_out, comm_of(comm), MPI_STATUS_IGNORE));
}

int mesh_MPI_Iprobe(int peer, int tag, Handle comm, int *has_come, void *status) {
  return checked(MPI_Iprobe(peer, tag, comm_of(comm), has_come, MPI_STATUS_IGNORE));
}

int mesh_MPI_Wait(MPI_Request *request, void *status) {
  return checked(MPI_Wait(request, MPI_STATUS_IGNORE));
}

int mesh_MPI_Test(MPI_Request *request, int *is_done, void *status) {
  return checked(MPI_Test(request, is_done, MPI_STATUS_IGNORE));
}
