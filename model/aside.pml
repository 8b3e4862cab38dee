/*
 * The rule by which an `aside` map accepts a SET, for one key. It mirrors
 * src/engine/aside/lua/ledger.lua; docs/internals/ledger.md explains it and model/check.sh runs it.
 *
 * A value is the version of the row that it was built from. Each script is one atomic step.
 * fill_timeout is T ticks, and a write-off follows PAUSE ticks with no miss.
 *
 * Scenario:  FILLERS  clients that miss, read the row, and SET or give up
 *            ROUNDS   how often each does so
 *            QUICK    they SET within PAUSE of their miss
 *            BLIND    a client reads the row and SETs with no miss
 *            PUT      a client SETs the new value, with no miss, after a change
 *            RENEW    clients give the copy a longer life
 *            STEPS    clients that miss, read the row, and store it in two steps (RPUSH, RPUSH)
 *            LOSS     Redis loses the ledger once
 *            HOT      a fixed schedule: one abandoned miss, then a change at every tick
 *            UNIQUE   no two SETs carry the same bytes
 * Each NO_... removes one rule.
 */

#ifndef T
#define T 2
#endif
#ifndef PAUSE
#define PAUSE 1
#endif
#ifndef FILLERS
#define FILLERS 0
#endif
#ifndef ROUNDS
#define ROUNDS 1
#endif
#ifndef CHANGES
#define CHANGES 1
#endif
#ifndef HORIZON
#define HORIZON 3
#endif
#ifndef NO_PAUSE
#define NO_PAUSE 0
#endif
#ifndef NO_OLDEST_CHANGE
#define NO_OLDEST_CHANGE 0
#endif
#ifndef NO_DOUBTFUL_ANSWERS
#define NO_DOUBTFUL_ANSWERS 0
#endif
#ifndef NO_LAST_MOMENT
#define NO_LAST_MOMENT 0
#endif

byte now, row;
byte changed_at[CHANGES + 1];

byte copy, copy_until;
#define cached (now < copy_until)

/* The ledger. Changes up to `forgotten` are no longer in it. */
byte open, open_until, last_miss, idle, idle_since;
byte suspects, suspect_until, votes, voted;
byte forgotten, lost_until;
#define in_doubt (now < lost_until)

/* When each client must have sent its SET, or 0. Time waits for them. */
byte due[FILLERS + 1];

/* A value that is built in steps: whether it starts with a first one, and the ledger's fields. */
bool headless;
byte steps_until, cut_at, cut_until;

inline close_all() {
  open = 0; open_until = 0; last_miss = 0; idle = 0; idle_since = 0;
  suspects = 0; votes = 0; voted = 0
}

inline lower_open(by) {
  open = open - by;
  if
  :: open == 0 -> close_all()
  :: else -> idle = (open < idle -> open : idle)
  fi
}

inline miss() {
#ifndef NO_WRITE_OFF
  if
  :: idle > 0 && now >= idle_since + 2 * T && (NO_PAUSE || now >= last_miss + PAUSE) ->
     lower_open(idle);
     idle = 0; votes = 0;
     suspects = (open < suspects -> open : suspects)
  :: else
  fi;
#endif
  open++; open_until = now + T; last_miss = now;
  if
  :: idle == 0 -> idle = open; idle_since = now
  :: else
  fi
}

inline change() {
  row++; changed_at[row] = now; copy = 0; copy_until = 0;
#ifndef NO_SUSPECTS
  if
  :: open > 0 -> suspects = open; votes = 0; suspect_until = now + T; open_until = now + T
  :: else
  fi
#endif
}

hidden byte cap, nth;
bool admitted;

/* The end of the life of a copy stored now, or 0 if nothing has changed within T. */
inline find_cap() {
  cap = (in_doubt -> lost_until : 0);
  for (nth : 1 .. CHANGES) {
    if
    :: nth > forgotten && nth <= row && changed_at[nth] + T > now ->
       cap = (cap == 0 || NO_OLDEST_CHANGE -> changed_at[nth] + T : cap)
    :: else
    fi
  }
  skip
}

inline vote(value) {
#ifndef UNIQUE
  if
  :: votes > 0 && voted == value -> votes++
  :: else -> votes = 1; voted = value; suspects = (open < suspects -> open : suspects)
  fi;
#endif
#if defined(NO_VOTES)
  admitted = false
#elif defined(NO_SPARE_VOTE)
  admitted = votes >= suspects
#else
  admitted = votes > suspects
#endif
}

inline set(value) {
  find_cap();
  if
#ifndef NO_DOUBT
  :: in_doubt -> admitted = false
#endif
  :: else ->
     if
     :: now >= suspect_until -> admitted = true
#ifndef NO_STRAGGLERS
     :: now < suspect_until && open == 0 -> admitted = false
#endif
     :: now < suspect_until && open > 0 && suspects > 0 -> vote(value)
     :: else -> admitted = true
     fi
  fi;
  if
  :: open > 0 && (NO_DOUBTFUL_ANSWERS || !in_doubt) -> lower_open(1)
  :: else
  fi;
#ifdef NO_CAP
  cap = 0;
#endif
  copy = (admitted -> value : 0);
  copy_until = (admitted -> (cap > 0 -> cap : 255) : 0);
  admitted = false
}

inline step(value, is_first) {
  find_cap();
  if
#ifndef NO_CUTS
  :: !cached && (now < cut_until || cap > 0 && open == 0 ||
                 now < steps_until && (cap > 0 || now >= cut_at)) ->
     if
     :: now >= cut_until && now >= steps_until -> steps_until = now + T; cut_at = now
     :: else
     fi;
     cut_until = now + PAUSE
#endif
  :: else ->
     /* Steps cannot vote. Only the one that creates the key answers a miss. */
     admitted = !in_doubt && (now >= suspect_until || suspects == 0 && open > 0);
     if
     :: !cached -> headless = !is_first; copy = value;
        if
        :: open > 0 -> lower_open(1)
        :: else
        fi
     :: else -> copy = (value < copy -> value : copy)
     fi;
     copy_until = (admitted -> (cached -> copy_until : (cap > 0 -> cap : 255)) : 0);
     steps_until = now + T;
     cut_at = (admitted -> copy_until : now);
     admitted = false
  fi;
  assert(!cached || !headless)
}

inline tick() {
  now++;
  if
  :: now >= open_until -> close_all()
  :: else
  fi;
  /* In any order, a stale value does not outlive its change by T. */
  assert(!cached || copy == row || now < changed_at[copy + 1] + T)
}

#ifdef QUICK
#define FILL PAUSE
#else
#define FILL T
#endif

proctype filler(byte me) {
  byte value, round;
end:
  do
  :: d_step { round < ROUNDS && !cached -> round++; miss(); due[me] = now + FILL; value = row }
     if
     :: d_step {
          set(value);
#ifndef BLIND
          /* In the usual order, a value read before a change is not stored after it. */
          assert(!cached || copy == row);
#endif
          due[me] = 0; value = 0
        }
     :: d_step { due[me] = 0; value = 0 }
     fi
  od
}

/* Its steps follow each other within PAUSE, and both come within T of its miss. */
proctype builder(byte me) {
  byte value, round;
end:
  do
  :: d_step { round < ROUNDS && !cached -> round++; miss(); due[me] = now + T; value = row }
     d_step { step(value, true); due[me] = (now + PAUSE < due[me] -> now + PAUSE : due[me]) }
     d_step { step(value, false); due[me] = 0; value = 0 }
  od
}

proctype blind() {
  byte value;
  d_step { value = row; due[FILLERS] = now + T }
  d_step { set(value); due[FILLERS] = 0; value = 0 }
}

proctype world() {
  byte client;
  bool late, put, lost;
end:
  do
  :: d_step { row < CHANGES -> change() }
  :: d_step {
       now < HORIZON ->
       for (client : 0 .. FILLERS) { late = late || due[client] == now + 1 }
       if
       :: !late -> tick()
       :: else
       fi;
       late = false; client = 0
     }
#ifdef PUT
  :: d_step { row > 0 && !put -> put = true; set(row) }
#endif
#ifdef RENEW
  /* Redis still has a key at the very moment of its deadline. */
  :: d_step {
       cached || NO_LAST_MOMENT && copy_until > 0 && now == copy_until ->
       find_cap(); copy_until = (cap > 0 -> cap : 255)
     }
#endif
#ifdef LOSS
  :: d_step {
       !lost -> lost = true;
       close_all(); suspect_until = 0; forgotten = row; lost_until = now + T; copy_until = 0
     }
#endif
#ifndef STEPS
  /* Redis's own eviction cuts a value as it would with no proxy. */
  :: d_step { cached -> copy = 0; copy_until = 0 }
#endif
  od
}

/* Equal values give hits after every change. Unique ones do once the miss is written off. */
proctype hot() {
  atomic {
    miss();
    do
    :: row < CHANGES ->
       tick(); change();
       miss(); set(row);
       if
       :: !cached -> miss(); set(row)
       :: else
       fi;
#ifdef UNIQUE
       assert(cached || now < 2 * T)
#else
       assert(cached)
#endif
    :: else -> break
    od
  }
}

init {
  atomic {
#ifdef HOT
    run hot()
#else
    byte me;
#ifdef STEPS
    for (me : 0 .. FILLERS - 1) { run builder(me) }
#else
    for (me : 0 .. FILLERS - 1) { run filler(me) }
#endif
#ifdef BLIND
    run blind();
#endif
    run world()
#endif
  }
}
