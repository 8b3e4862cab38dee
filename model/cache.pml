/* The guard protocol, the follower and the local cache, for one key. model/check.sh runs it.
 *
 * Each d_step is one script call or one step of Postgres. A row's value is its version: the number
 * of commits so far. `floor` is the lowest version that a read which starts now may return.
 *
 * WRITERS and READERS set how many there are; each reader reads twice. The other parts are optional:
 *   WAL      a follower, and one write made in SQL
 *   PURGE    the stream breaks once, and the follower purges under a new epoch
 *   MEMORY   reader 0 has a local cache
 * WITHOUT names one rule to take out.
 */
#define INTENT      1
#define OVERLAP     2
#define WRITER_CAS  3
#define READER_CAS  4
#define VISIBILITY  5
#define EPOCH       6
#define BARRIER     7
#define STAMP       8
#ifndef WITHOUT
#define WITHOUT 0
#endif
#define RULE(name) (WITHOUT != name)

#define EMPTY 99
#define NOBODY 0
#define BY_SQL 98
#define READER_TOKEN(reader, read) (10 + 2 * (reader) + (read))

/* Postgres. A commit is logged, and so streamed, before it is shown. */
byte logged, shown;
byte committer[WRITERS + 2];

/* Redis. Writer n's token is n. */
byte cached = EMPTY, holder = NOBODY;
bool intent[WRITERS + 1];
byte intent_count;
byte epoch;
bool listed = true;

/* The proxy with a local cache. */
byte remembered = EMPTY;
byte notices_sent, notices_applied;

byte floor;

inline drop() {
  cached = EMPTY;
  holder = NOBODY;
#ifdef MEMORY
  notices_sent++
#endif
}

inline require(version) {
  if :: version > floor -> floor = version :: else fi
}

inline remove_intent(writer) {
  if :: intent[writer] -> intent[writer] = false; intent_count-- :: else fi
}

/* The row's lock is held until the commit shows. */
inline commit(who, version) {
  d_step { logged == shown; logged++; version = logged; committer[version] = who };
  shown = version
}

active [WRITERS] proctype Writer() {
  byte me = _pid + 1, version, began_in;
  bool trusted;

  d_step {                                                      /* begin */
    began_in = epoch; trusted = listed;
    if
    :: RULE(INTENT) ->
       drop();
       if :: intent_count == 0 || !RULE(OVERLAP) -> holder = me :: else fi;
       intent[me] = true; intent_count++
    :: else
    fi
  };
  if
  :: commit(me, version);
     if
     :: d_step {                                                /* finish, and OK */
          remove_intent(me);
          if
          :: (holder == me || !RULE(WRITER_CAS)) && trusted && (began_in == epoch || !RULE(EPOCH)) ->
             cached = version
          :: else -> drop()
          fi;
          require(version)
        }
     :: d_step { require(version) };                            /* OK, though finish has failed */
        d_step { remove_intent(me); drop() }                    /* its retry */
     :: d_step { remove_intent(me) }                            /* killed; the intent expires */
     fi
  :: d_step { remove_intent(me) }                               /* killed before its commit */
  fi
}

active [READERS] proctype Reader() {
  byte me = _pid - WRITERS, read, at_least, value, token, asked_in, stamp, barrier;
  bool current;

  for (read : 0 .. 1) {
    d_step { at_least = floor; value = EMPTY; token = NOBODY; current = false };
#ifdef MEMORY
    if
    :: me == 0 ->
       d_step { value = remembered; stamp = notices_applied };
       if
       :: value != EMPTY && RULE(BARRIER) ->
          barrier = notices_sent;
          d_step {
            notices_applied >= barrier;
            if :: notices_applied != stamp -> value = EMPTY :: else fi;
            stamp = notices_applied
          }
       :: else
       fi
    :: else
    fi;
#endif
    if
    :: value == EMPTY ->
       if
       :: d_step {                                              /* acquire */
            listed;
            asked_in = epoch;
            if
            :: cached != EMPTY -> value = cached; current = true
            :: cached == EMPTY && intent_count == 0 ->
               if :: holder < READER_TOKEN(0, 0) -> holder = READER_TOKEN(me, read) :: else fi;
               token = holder                                   /* its own, or another reader's */
            :: else
            fi
          }
       :: skip                                                  /* untrusted, or Redis is down */
       fi;
       if
       :: value == EMPTY ->
          value = shown;                                        /* SELECT */
          d_step {                                              /* fill */
            if
            :: token != NOBODY && (holder == token || !RULE(READER_CAS) && intent_count == 0) &&
               (asked_in == epoch || !RULE(EPOCH)) ->
               cached = value; holder = NOBODY; current = true
            :: else
            fi
          }
       :: else
       fi;
#ifdef MEMORY
       d_step {
         if
         :: me == 0 && current && (notices_applied == stamp || !RULE(STAMP)) -> remembered = value
         :: else
         fi
       }
#endif
    :: else
    fi;
    d_step {                                                    /* the reply */
      assert(value >= at_least);
      /* Once a client has seen a proxy's write, no later read may miss it. */
      if :: value > 0 && committer[value] != BY_SQL -> require(value) :: else fi;
      at_least = 0; value = 0; token = 0; asked_in = 0; stamp = 0; barrier = 0; current = false
    }
  }
}

active proctype Background() {
end:
  do
  :: d_step { cached != EMPTY; cached = EMPTY }                 /* eviction */
  :: d_step { holder != NOBODY && intent_count == 0; holder = NOBODY } /* a token expires */
  :: d_step { notices_applied < notices_sent; notices_applied++; remembered = EMPTY }
  od
}

#ifdef WAL
active proctype SqlWriter() {
  byte version;
  commit(BY_SQL, version)
}

active proctype Follower() {
  byte applied;
end:
  do
  :: d_step {                                                   /* invalidate */
       applied < logged && (applied < shown || !RULE(VISIBILITY));
       applied++;
       if :: committer[applied] != holder -> drop() :: else fi
     }
  :: d_step { applied <= shown && applied > floor; floor = applied }   /* TL.WAIT answers */
#ifdef PURGE
  :: d_step {                                                   /* withdraw; a new slot skips ahead */
       epoch == 0;
       listed = false; epoch++; applied = logged;
#ifdef MEMORY
       notices_sent++
#endif
     };
     shown >= applied;
     cached = EMPTY;                                            /* the purge leaves guards alone */
     d_step { listed = true; epoch++ }
#endif
  od
}
#endif
