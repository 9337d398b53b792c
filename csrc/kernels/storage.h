// Ops on the storage of an index: finding ids, and placing, writing and vacating rows.
//
// A row that is not in use has id -1. List l holds rows starts[l] to ends[l], and no two overlap.
// Rows and lists that are out of range are skipped, never followed.
#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// A hash table with linear probing. A slot holds only a row, as that row's id is its key. Which
// slot a row gets may differ from run to run; what is found does not.
struct IdMap {
  static constexpr int kEmpty = -1;
  static constexpr int kErased = -2;  // may be taken again, but does not end a probe

  void* slots;  // (size): int64 if is_wide, else int32
  int64_t size;
  bool is_wide;
};

// Enters every row that is in use. The map must have a free slot for each.
struct MapIds {
  IdMap map;
  const int64_t* held;  // (rows)
  int64_t rows;
};

void map_ids(CpuContext& context, const MapIds& args);
void map_ids(CudaContext& context, const MapIds& args);

struct FindIds {
  IdMap map;
  const int64_t* held;  // (rows)
  int64_t rows;
  const int64_t* ids;  // (count)
  int64_t count;       // may be 0
  int64_t* found;      // (count): a row, or -1
  int64_t* misses;     // (2): how many ids are -1, and how many others are absent
};

void find_ids(CpuContext& context, const FindIds& args);
void find_ids(CudaContext& context, const FindIds& args);

// The list that holds each row, or else 0. Every list is tried, so it is for few rows.
struct ListsOf {
  const int64_t* rows;  // (count)
  int64_t count;
  const int64_t* starts;  // (lists)
  const int64_t* ends;    // (lists)
  int64_t lists;
  int64_t* found;  // (count)
};

void lists_of(CpuContext& context, const ListsOf& args);
void lists_of(CudaContext& context, const ListsOf& args);

// A stable sort that compares every key with every other, so it is for few.
struct SortFew {
  const void* keys;  // (count): int64 if are_wide, else int32
  int64_t count;
  bool are_wide;
  void* sorted;    // (count), of the same type
  int64_t* order;  // (count): where each stood
};

void sort_few(CpuContext& context, const SortFew& args);
void sort_few(CudaContext& context, const SortFew& args);

// Gives each newcomer the next row of its list.
struct PlaceRows {
  const int32_t* joined;  // (count): the newcomers' lists, ascending
  const int64_t* order;   // (count): where each stood before that sort; null if they stood so
  int64_t count;          // may be 0
  const int64_t* ends;    // (lists)
  const int64_t* limits;  // (lists)
  int64_t lists;
  int64_t* rows;       // (count), in the order before the sort
  int64_t* new_ends;   // (lists)
  int64_t* overflows;  // (1): how many rows are at or past the limit of their list
};

void place_rows(CpuContext& context, const PlaceRows& args);
void place_rows(CudaContext& context, const PlaceRows& args);

// Plans how lists close up when rows leave them. A list that loses d rows gives up its last d, its
// tail. The rows of the tail that stay fill the holes before it, in order:
//
//   before  a B c D e F g     B, D and F leave      tails    4 5 6
//   after   a e c g                                 targets  1 5 3
struct VacateRows {
  const int64_t* rows;    // (count), distinct and ascending
  const int64_t* left;    // (count): the list of each
  int64_t count;          // may be 0
  const int64_t* starts;  // (lists)
  const int64_t* ends;    // (lists)
  int64_t lists;
  int64_t* tails;     // (count)
  int64_t* targets;   // (count): where each of the tails moves; itself, if it leaves
  int64_t* new_ends;  // (lists)
};

void vacate_rows(CpuContext& context, const VacateRows& args);
void vacate_rows(CudaContext& context, const VacateRows& args);

struct ColumnWrite {
  uint8_t* column;        // (rows, bytes)
  const uint8_t* values;  // (count, bytes), or null for zeros
  int64_t bytes;
};

// Writes whole rows in place, and keeps the map in step.
struct WriteRows {
  IdMap map;      // of size 0 if there is none
  int64_t* held;  // (rows)
  int64_t rows;
  const int64_t* targets;  // (count), distinct
  const int64_t* ids;      // (count), or null for -1
  int64_t count;
  const ColumnWrite* columns;  // (column_count), on the host
  int64_t column_count;
};

void write_rows(CpuContext& context, const WriteRows& args);
void write_rows(CudaContext& context, const WriteRows& args);

}  // namespace torchpq
