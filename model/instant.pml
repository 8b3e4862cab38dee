/* A read of two keys that joins copies to a load, beside MSETs of both. model/check.sh runs it.
 *
 * Each key is on a shard of its own. One MSET writes both rows, so they always have the same
 * version, and so must the reply. cache.pml shows that a copy is current while it exists; here any
 * key with no intent may get a current copy at any time. WITHOUT names one rule to take out.
 */
#define CONFIRM 1
#define BARRIER 2
#ifndef WITHOUT
#define WITHOUT 0
#endif
#define RULE(name) (WITHOUT != name)

#define EMPTY 99

byte version;
byte cached[2] = EMPTY, intents[2];
byte notices_sent[2], notices_applied[2];

inline begin(key) {
  d_step { cached[key] = EMPTY; intents[key]++; notices_sent[key]++ }
}

active [2] proctype Writer() {
  if :: begin(0); begin(1) :: begin(1); begin(0) fi;
  version++;                                                    /* COMMIT */
  intents[0]--;                                                 /* finish */
  intents[1]--
}

active [2] proctype Shard() {
  byte key = _pid - 2;
end:
  do
  :: d_step { intents[key] == 0; cached[key] = version }        /* a fill */
  :: cached[key] = EMPTY                                        /* an eviction, unannounced */
  :: d_step { notices_applied[key] < notices_sent[key]; notices_applied[key]++ }
  od
}

active proctype Reader() {
  byte key, barrier, position[2], value[2];
  bool is_copy[2], lasted = true;

  d_step { position[0] = notices_applied[0]; position[1] = notices_applied[1] };
  for (key : 0 .. 1) {                                          /* acquire */
    d_step { value[key] = cached[key]; is_copy[key] = value[key] != EMPTY }
  }
  atomic {                                                      /* one SELECT for the rest */
    if :: !is_copy[0] -> value[0] = version :: else fi;
    if :: !is_copy[1] -> value[1] = version :: else fi
  };
  for (key : 0 .. 1) {
    if
    :: is_copy[key] && RULE(CONFIRM) ->
       barrier = notices_sent[key];
       notices_applied[key] >= barrier || !RULE(BARRIER);
       lasted = lasted && notices_applied[key] == position[key]
    :: else
    fi
  }
  assert(!lasted || value[0] == value[1])
}
