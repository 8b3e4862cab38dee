/* Read leases, for one key, one writer and one other proxy that answers from its memory.
 * model/check.sh runs it. It mirrors src/trust/leases/, and leaves tokens and intents to cache.pml.
 *
 * Each d_step is one script call, one message, or one step of a proxy. Time is in ticks, and may
 * pass between any two steps, so every proxy may freeze and every message may be late.
 *
 *   LOSS     Redis loses the roster once
 * WITHOUT names one rule to take out.
 */
#define ACK          1   /* a writer waits for each holder */
#define BEFORE_COMMIT 2  /* and does so before it commits */
#define PROBATION    3   /* a new holder has no lease until every older view has expired */
#define VIEW_EXPIRY  4   /* a writer's view of the roster expires */
#define SECOND_LOOK  5   /* a silent holder's lease is read after the drop, not before */
#define PING         6   /* a lease starts only once earlier notices are applied */
#define LOST_ROSTER  7   /* a roster that is new may lack a holder */
#ifndef WITHOUT
#define WITHOUT 0
#endif
#define RULE(name) (WITHOUT != name)

#define LEASE 2
#define VIEW 2
#define HORIZON 7

byte now = LEASE;

/* Redis. The holder is listed until VIEW after its lease. */
byte listed_since, leased_until, roster_since;
bool was_listed;
#define listed (was_listed && now < leased_until + VIEW)
bool dropped, asked;

/* The holder has the old value in memory until it applies the drop. */
bool has_old = true, acked;
byte lease_end;

/* Whether any client may have seen the new value. */
bool committed;

active proctype Holder() {
  byte sent; bool granted, due;
end:
  do
  :: d_step { now < HORIZON -> sent = now };
     d_step {                                                   /* register */
       if :: !listed -> listed_since = now :: else fi;
       was_listed = true; leased_until = now + LEASE;
       granted = now >= listed_since + VIEW || !RULE(PROBATION)
     };
     due = dropped;                                             /* PING */
     d_step {
       !due || !has_old || !RULE(PING);
       if :: granted -> lease_end = sent + LEASE :: else fi;
       sent = 0; granted = false; due = false
     }
  od
}

active proctype Writer() {
  byte viewed_at, until, complete_at; bool saw_holder;

  d_step {                                                      /* a view, at any earlier time */
    viewed_at = now; saw_holder = listed; until = leased_until;
    complete_at = roster_since + LEASE
  };
  d_step { dropped = true; asked = saw_holder };                /* begin */
  if :: !RULE(BEFORE_COMMIT) -> committed = true :: else fi;
  if
  :: now >= viewed_at + VIEW && RULE(VIEW_EXPIRY) ->
     d_step { saw_holder = listed; asked = true; complete_at = roster_since + LEASE }
  :: else
  fi;
  if
  :: saw_holder && RULE(ACK) ->
     if
     :: acked
     :: d_step {
          if
          :: RULE(SECOND_LOOK) -> until = leased_until; complete_at = roster_since + LEASE
          :: else
          fi
        };
end_silent:
        acked || now >= until
     fi
  :: else
  fi;
end_lost:
  now >= complete_at || !RULE(LOST_ROSTER);
  committed = true
}

active proctype World() {
  bool lost;
end:
  do
  :: d_step { now < HORIZON -> now++ }
  :: d_step { dropped && has_old -> has_old = false }
  :: d_step { asked && !has_old && !acked -> acked = true }
  :: d_step { now < lease_end && has_old -> assert(!committed) }   /* a read from memory */
#ifdef LOSS
  :: d_step {
       !lost -> lost = true;
       was_listed = false; listed_since = 0; leased_until = 0; roster_since = now
     }
#endif
  od
}
