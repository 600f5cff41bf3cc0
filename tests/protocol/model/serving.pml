/* The serving kernel's steps, in the manner of protocol.pml, which has the meaning of the sizes.
 *
 * A call is a gather, a reduce-scatter, an all-reduce with a folded sequel, or another kernel's,
 * of which only the signatures matter here. Each rank owns one piece of lines. A line's cells and
 * its tail are written in either order, and a place that was not cleared passes for a new one.
 * The first matmul is one tile in two splits, and the second one tile.
 */

#define NOTHING 0
#define TAIL_WAIT 1
#define CELL_MARKS 2
#define TAIL_CLEARING 3
#define CELL_CLEARING 4
#define SECOND_INBOX 5
#define GREETING 6
#define SIGNATURE_COMPARISON 7
#define SPLIT_WAIT 8
#define SPLIT_CLEARING 9
#define LAST_SPLIT_JOINS 10
#define STRIP_WAIT 11
#define WHOLE_ROW_WAIT 12
#define FACTOR_WAIT 13
#define ERRAND_ORDER 14
#define ABORT 15
#define LACKS(safeguard) (WITHOUT == safeguard)

#define GATHER 1
#define SCATTER 2
#define SEQUEL 3
#define OTHER 4
#define KINDS 4

/* What a worker does next. */
#define IDLE 0
#define ANNOUNCE 1
#define GREET 2
#define SPLIT 3
#define JOIN 4
#define SEND 5
#define TAKE 6
#define NORM 7
#define MULTIPLY 8
#define SCALE 9
#define POST_CELLS 10
#define POST_TAIL 11
#define LEAVE 12

#define STAMPS 8

typedef Writer {
  byte signature[2];
  byte cells[4], tails[4];  /* By parity, then by hop. */
}

typedef Rank {
  Writer from[RANKS];
  bit aborted;

  byte sequence = 1;
  bit fault, crowded;
  byte kind, entered, exited, next_split, next_errand, next_tile;
  byte spill;
  bit in_place, factor, multiplied;
  byte phase[2 * CLUSTERS];  /* A cluster's consumers, then its movers. */
}

Rank ranks[RANKS];
byte kind_of_call[CALLS + 1];
byte mismatched_call;
bit timed_out;
hidden byte i;

#define rank (_pid % RANKS)
#define index (_pid / RANKS)
#define me ranks[rank]
#define self me.phase[index]
#define mover me.phase[index + 1]
#define MOVES (index % 2 == 1)
#define PEER(distance) ((rank + (distance)) % RANKS)
#define ALL_PEERS(holds) (holds(PEER(1)) && holds(PEER(RANKS - 1)))
#define ANY_PEER(holds) (holds(PEER(1)) || holds(PEER(RANKS - 1)))
#define ALL_RANKS(holds) (holds(rank) && ALL_PEERS(holds))

#define SIGNATURE (me.sequence * STAMPS + me.kind)
#define SEEN(peer) me.from[peer].signature[me.sequence % 2]
#define ENTERED(peer) (SEEN(peer) / STAMPS == me.sequence)
#define MATCHES(peer) (LACKS(SIGNATURE_COMPARISON) -> ENTERED(peer) : SEEN(peer) == SIGNATURE)
#define DIFFERS(peer) (ENTERED(peer) && !MATCHES(peer))

/* ---- Lines ---- */

#define PLACE(hop) ((LACKS(SECOND_INBOX) -> 0 : me.sequence % 2) * 2 + (me.kind == SEQUEL && hop))
#define POSTED PLACE(MOVES)
#define READ PLACE(self == TAKE)
#define HAS_COME(writer) \
  ((me.from[writer].tails[READ] != 0 || LACKS(TAIL_WAIT)) && \
   (me.from[writer].cells[READ] != 0 || LACKS(CELL_MARKS)))
#define IS_NEW(writer) \
  (me.from[writer].tails[READ] == me.sequence && me.from[writer].cells[READ] == me.sequence)
#define POST(field) for (i : 0 .. RANKS - 1) { ranks[i].from[rank].field[POSTED] = me.sequence }

/* Lines are read before any signature has matched. After a mismatch they may hold anything. */
inline read_lines() {
  assert(ALL_RANKS(IS_NEW) || mismatched_call != 0);
  for (i : 0 .. RANKS - 1) {
    me.from[i].tails[READ] = (LACKS(TAIL_CLEARING) -> me.from[i].tails[READ] : 0);
    me.from[i].cells[READ] = (LACKS(CELL_CLEARING) -> me.from[i].cells[READ] : 0)
  }
}

/* ---- Queues ---- */

#define ERRANDS (me.kind == SEQUEL -> 3 : (me.kind == GATHER -> 2 : me.kind == SCATTER))
#define SWAPPED (LACKS(ERRAND_ORDER) && ERRANDS > 1 && me.next_errand < 2)
#define REDUCES (me.kind == SCATTER || me.kind == SEQUEL)
#define HAS_SECOND (me.kind == GATHER || me.kind == SEQUEL)

inline claim() {
  if
  :: MOVES && me.next_errand < ERRANDS ->
       self = SEND + (SWAPPED -> 1 - me.next_errand : me.next_errand);
       me.next_errand++
  :: !MOVES && REDUCES && me.next_split < 2 ->
       self = (me.next_split == LACKS(LAST_SPLIT_JOINS) -> SPLIT : JOIN);
       me.next_split++
  :: !MOVES && !(REDUCES && me.next_split < 2) && HAS_SECOND && me.next_tile == 0 ->
       self = MULTIPLY;
       me.next_tile++
  :: else -> self = LEAVE
  fi
}

inline post_one_half() {
  if
  :: POST(cells); self = POST_TAIL
  :: POST(tails); self = POST_CELLS
  fi
}

/* ---- Entering and leaving ---- */

inline enter() {
  if
  :: index == 0 ->
       if
       :: kind_of_call[me.sequence] == 0 -> kind_of_call[me.sequence] = GATHER
       :: kind_of_call[me.sequence] == 0 -> kind_of_call[me.sequence] = SCATTER
       :: kind_of_call[me.sequence] == 0 -> kind_of_call[me.sequence] = SEQUEL
       :: kind_of_call[me.sequence] == 0 -> kind_of_call[me.sequence] = OTHER
       :: else
       fi;
       me.kind = kind_of_call[me.sequence];
       if
       :: MISMATCHES && rank == 0 && mismatched_call == 0 ->
            mismatched_call = me.sequence;
            if
            :: me.kind = me.kind % KINDS + 1
            :: me.kind = (me.kind + 1) % KINDS + 1
            :: me.kind = (me.kind + 2) % KINDS + 1
            fi
       :: true
       fi
  :: else
  fi;
  me.entered++;
  if
  :: me.entered < CLUSTERS -> me.crowded = 1
  :: true
  fi;
  if
  :: me.fault -> self = LEAVE; mover = LEAVE
  :: else -> claim(); mover = (index == 0 -> ANNOUNCE : GREET)
  fi
}

inline end_call() {
  if
  :: me.fault || me.aborted ->
       assert(timed_out || mismatched_call != 0);
       me.fault = 1;
       for (i : 0 .. RANKS - 1) { ranks[i].aborted = 1 }
  :: else ->
       assert(mismatched_call == 0 || me.sequence < mismatched_call);
       assert(me.in_place == (me.kind != OTHER) && me.multiplied == HAS_SECOND)
  fi;
  me.kind = 0; me.entered = 0; me.exited = 0; me.next_split = 0; me.next_errand = 0;
  me.next_tile = 0; me.in_place = 0; me.factor = 0; me.multiplied = 0;
  me.sequence++
}

#define WORKS (self > ANNOUNCE && self < POST_CELLS)

active [RANKS * 2 * CLUSTERS] proctype work() {
  do
  :: atomic {
       !MOVES && self == IDLE && me.entered == index / 2 && !me.crowded && me.sequence <= CALLS ->
       enter()
     }
  :: d_step {
       self == ANNOUNCE ->
       for (i : 0 .. RANKS - 1) { ranks[i].from[rank].signature[me.sequence % 2] = SIGNATURE }
       self = GREET
     }
  /* Only the first cluster waits. */
  :: d_step {
       self == GREET && (index > 1 || (LACKS(GREETING) && me.kind != OTHER) || ALL_PEERS(MATCHES)) ->
       claim()
     }

  :: d_step { self == SPLIT -> me.spill = me.sequence; claim() }
  :: atomic {
       self == JOIN && (me.spill != 0 || LACKS(SPLIT_WAIT)) ->
       assert(me.spill == me.sequence);
       me.spill = (LACKS(SPLIT_CLEARING) -> me.spill : 0);
       post_one_half()
     }
  :: d_step { self == POST_CELLS -> POST(cells); claim() }
  :: d_step { self == POST_TAIL -> POST(tails); claim() }

  :: atomic { self == SEND && me.kind == GATHER -> post_one_half() }
  :: atomic { self == SEND && me.kind == SEQUEL && ALL_RANKS(HAS_COME) -> read_lines(); post_one_half() }
  :: d_step {
       (self == TAKE || (self == SEND && me.kind == SCATTER)) && ALL_RANKS(HAS_COME) ->
       read_lines(); me.in_place = 1; claim()
     }
  :: d_step {
       self == NORM && (me.in_place || LACKS(WHOLE_ROW_WAIT)) ->
       assert(me.in_place); me.factor = 1; claim()
     }

  :: d_step {
       self == MULTIPLY && (me.in_place || LACKS(STRIP_WAIT)) -> assert(me.in_place); self = SCALE
     }
  :: d_step {
       self == SCALE && (me.kind == GATHER || me.factor || LACKS(FACTOR_WAIT)) ->
       assert(me.kind == GATHER || me.factor); me.multiplied = 1; claim()
     }

  /* Faults. After one, a worker may stop at any wait, or go on. */
  :: d_step { self == GREET && index == 1 && ANY_PEER(DIFFERS) -> me.fault = 1; self = LEAVE }
  :: d_step { WORKS && TIMEOUTS && rank == 0 && !timed_out -> timed_out = 1; me.fault = 1; self = LEAVE }
  :: d_step { WORKS && (me.fault || (me.aborted && !LACKS(ABORT))) -> me.fault = 1; self = LEAVE }

  :: d_step {
       !MOVES && self == LEAVE && mover == LEAVE ->
       self = IDLE;
       mover = IDLE;
       me.crowded = 0;
       me.exited++;
       if
       :: me.exited == CLUSTERS -> end_call()
       :: else
       fi
     }
  :: me.sequence > CALLS && timeout -> break
  od
}
