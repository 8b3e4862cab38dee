/* The write-behind queue, for one key. model/check.sh runs it.
 *
 * Each d_step is one script call or one step of Postgres. Write n is bit n, so a row's value shows
 * which increments it has had. The key's entry is a list of parts, each named by its first write.
 * A client makes WRITES writes. Two drainers each try one delivery, and may die at any point; then
 * a last one empties the queue.
 *
 * The other parts are optional:
 *   ADD      SQL adds to the column
 *   DELETE   SQL deletes the row
 *   RESTORE  Redis goes back in time, once
 *   SETS     the writes are SETs of ever higher values
 * WITHOUT names one rule to take out.
 */
#define DELTAS        1
#define STAYS_DELETED 2
#define LANDED        3
#define LOCK          4
#define SEAL          5
#define FENCE         6
#define ENQUEUE_CAS   7
#define SETTLE_CAS    8
#ifndef WITHOUT
#define WITHOUT 0
#endif
#define RULE(name) (WITHOUT != name)

#ifndef WRITES
#define WRITES 3
#endif
#define NONE 99
#define BY_SQL 128
#define BIT(n) (1 << (n))
#define WRITES_OF(entry) (entry.part[0] | entry.part[1] | entry.part[2])

typedef Entry {
  byte part[3];
  /* The part that a write may join. */
  byte open = NONE;
  /* The row as the entry's first write saw it. */
  byte base;
  byte stamp
}

/* Postgres. `landed` has a bit for each part, and commits with the row. */
byte value, landed;
bool exists = true, locked;

/* Redis. */
Entry queued;
byte stamps;

/* The writer's connection to Redis, and the last one on which it raised the fence. */
byte connection, fenced_on;

/* What was acknowledged or committed, less what Redis lost. */
byte owed;
bool deleted;

inline copy(from, to) {
  to.part[0] = from.part[0]; to.part[1] = from.part[1]; to.part[2] = from.part[2];
  to.open = from.open; to.base = from.base; to.stamp = from.stamp
}

inline restamp() {
  stamps++;
  queued.stamp = stamps
}

proctype Writer() {
  byte n, seen, joins, asked_on;
  do
  :: n == WRITES -> break
  :: else ->
    d_step {
      if
      :: fenced_on != connection && RULE(FENCE) -> queued.open = NONE; fenced_on = connection
      :: else
      fi;
      seen = queued.stamp; joins = queued.open; asked_on = connection
    };
    d_step {
      if
      :: asked_on == connection && (seen == queued.stamp || !RULE(ENQUEUE_CAS)) ->
        if :: WRITES_OF(queued) == 0 -> queued.base = value :: else fi;
        queued.open = (joins == NONE -> n : joins);
        queued.part[queued.open] = queued.part[queued.open] | BIT(n);
        restamp();
        owed = owed | BIT(n);
        n++
      :: else
      fi;
      seen = 0; joins = 0; asked_on = 0
    }
  od
}

inline land(writes) {
#ifdef SETS
  /* An older value never replaces a newer one. */
  assert(writes > value);
  value = writes
#else
  if
  :: !exists && RULE(STAYS_DELETED)
  :: else ->
    /* No increment counts twice, and a deleted row stays deleted. */
    assert((value & writes) == 0 && !deleted);
    value = (RULE(DELTAS) -> value : taken.base | value & ~BY_SQL) | writes
  fi
#endif
}

inline deliver(mortal) {
  d_step { !locked || !RULE(LOCK); locked = true };
  d_step {
    if :: queued.open != NONE && RULE(SEAL) -> queued.open = NONE; restamp() :: else fi;
    copy(queued, taken)
  };
  known = (RULE(LANDED) -> landed : 0);
  if
  :: mortal -> locked = false
  :: d_step {
      for (i : 0 .. 2) {
        if
        :: taken.part[i] != 0 && (known & BIT(i)) == 0 -> land(taken.part[i]); landed = landed | BIT(i)
        :: else
        fi
      };
      locked = false; known = 0; i = 0
    };
    if
    :: mortal
    :: d_step {
        /* An entry that has changed gets a receipt for the parts that were taken. */
        for (i : 0 .. 2) {
          if
          :: taken.part[i] != 0 || queued.stamp == taken.stamp || !RULE(SETTLE_CAS) ->
            queued.part[i] = 0;
            queued.open = (queued.open == i -> NONE : queued.open)
          :: else
          fi
        };
        restamp(); i = 0
      }
    fi
  fi
}

proctype Drainer() {
  Entry taken;
  byte known, i;
  deliver(true)
}

proctype Sql() {
#ifdef ADD
  d_step { !locked; value = value | BY_SQL; owed = owed | BY_SQL }
#endif
#ifdef DELETE
  d_step { !locked; exists = false; deleted = true }
#endif
  skip
}

proctype Restore() {
  Entry saved;
  byte owed_then;
  d_step { copy(queued, saved); owed_then = owed };
  d_step { copy(saved, queued); owed = owed & (owed_then | BY_SQL); connection++ }
}

init {
  Entry taken;
  byte known, i;
  atomic {
    run Writer(); run Drainer(); run Drainer(); run Sql();
#ifdef RESTORE
    run Restore()
#endif
  };
  _nr_pr == 1;
  deliver(false);
#ifdef SETS
  /* The row has the last value that Redis kept, or a later one. */
  assert(owed == 0 || 2 * value > owed)
#else
  assert(deleted || (value & owed) == owed)
#endif
}
