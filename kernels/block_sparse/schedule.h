// Which tiles each worker of a persistent grid computes, worked out from the row count alone.
//
// A tile is a row of tiles times a group of columns, and the groups are ranked by falling cost. The
// tiles are dealt out in that order, to the workers forwards and then backwards in turn, which
// balances them almost as well as a greedy schedule.
//
// In time the rows go in phases, each as many as stay in L2. For that each worker starts
// at another of its turns, and a group's rows are assigned in the order in which its tiles run.
// That needs no more rows than workers, so the rows first go in bands of that many.
#pragma once

#include "opkit/divisor.h"

namespace opkit {

struct Schedule {
  struct Band {
    Divisor<int32> rows, turns, phases;
  };

  // A full band has a row for each worker and a turn for each group. The last may have fewer.
  Band full, last;
  int32 full_bands;
  int32 heavy;  // the groups whose cost is nearer the highest than the lowest

  struct Tile {
    int32 row, rank;  // the rank is negative after a worker's last tile
  };

  // How many rows the workers start in.
  OPKIT_DEVICE int first_rows() const {
    const Band& band = full_bands ? full : last;
    return band.phases.quotient(band.rows.value);
  }

  OPKIT_DEVICE Tile tile(int worker, int number) const {
    const int workers = full.rows.value, groups = full.turns.value;
    const int above = lesser(full.turns.quotient(number), full_bands);
    const Band band = above < full_bands ? full : last;
    const int rows = band.rows.value, turns = band.turns.value;
    // The second turn and the last go backwards, to make up for the first. If that has all the
    // heavy tiles, it takes all the others to do so.
    const bool is_steep = heavy * rows <= workers;
    const auto backwards = [&](int turn) {
      return turn == 1 || (turn && (is_steep || (turns - turn) % 2));
    };
    const auto dealt = [&](int turn) {
      return turn * workers + (backwards(turn) ? workers - 1 - worker : worker);
    };
    const int own_turns = turns - (dealt(turns - 1) >= rows * groups);
    number -= above * groups;
    if (number >= own_turns) return {0, -1};

    const Divisor<int32> phases = band.phases;
    if (phases.value ==
        1) {  // any order will do, and a small launch starts sooner without the rest
      const int place = dealt(number);
      return {above * workers + band.rows.remainder(place), band.rows.quotient(place)};
    }

    // A worker takes its turns in the order of their phase, which neighbours have one apart.
    const auto phase = [&](int turn, int who) {
      return phases.remainder(who + band.turns.quotient(turn * phases.value));
    };
    const int wrapped = phases.quotient(phases.remainder(worker) * turns);
    int turn = lesser(turns - wrapped, own_turns) + number;
    turn -= turn < own_turns ? 0 : own_turns;
    const int rank = band.rows.quotient(dealt(turn)), own = phase(turn, worker);

    // The row is the number of the group's tiles that come earlier. They lie in at most two turns,
    // in each of them with `count` neighbouring workers.
    const auto earlier = [&](int in_turn, int at, int count) {
      const int lowest = backwards(in_turn) ? workers - at - count : at;
      const int start = phase(in_turn, lowest), rest = phases.remainder(count);
      const int limit = own + (in_turn < turn);
      return phases.quotient(count) * limit + lesser(greater(limit - start, 0), rest) +
             lesser(greater(start + rest - phases.value, 0), limit) +
             (in_turn == turn ? phases.quotient(worker - lowest) : 0);
    };
    const int first = full.rows.quotient(rank * rows), at = rank * rows - first * workers;
    const int count = lesser(rows, workers - at);
    const int row = earlier(first, at, count) + earlier(first + 1, 0, rows - count);
    return {above * workers + row, rank};
  }
};

}  // namespace opkit
