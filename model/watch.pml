/* WATCH and EXEC on a key whose row others insert and delete. model/check.sh runs it.
 *
 * EXEC must fail if a write has committed since WATCH was answered. WITHOUT names one rule to take
 * out.
 */
#define MARK          1
#define SECOND_LOOK   2
#define BEFORE_COMMIT 3
#define UNDER_LOCK    4
#ifndef WITHOUT
#define WITHOUT 0
#endif
#define RULE(name) (WITHOUT != name)

#define MISSING 0
#define MINE 1
#define ANOTHERS 2

byte commits, row = MISSING;                                    /* a row's value is its version */
bool locked;
byte mark;

active [3] proctype Writer() {
  d_step { !locked; locked = true };
  if
  :: row == MISSING -> d_step { commits++; row = commits; locked = false }
  :: else ->
     if :: RULE(BEFORE_COMMIT) -> mark = 0 :: else fi;
     d_step { commits++; row = MISSING; locked = false };
     if :: !RULE(BEFORE_COMMIT) -> mark = 0 :: else fi
  fi
}

active proctype Watcher() {
  byte version, my_mark, commits_at_watch;
  bool stands;

  d_step { version = row; commits_at_watch = commits };         /* WATCH */
  if
  :: version == MISSING && RULE(MARK) ->
     d_step { if :: mark == 0 -> mark = MINE :: else fi; my_mark = mark };
     d_step { if :: RULE(SECOND_LOOK) -> version = row :: else fi; commits_at_watch = commits }
  :: else
  fi;
  stands = my_mark == 0 || mark == my_mark;                     /* EXEC */
  d_step { !locked; locked = true };
  if :: RULE(UNDER_LOCK) -> stands = my_mark == 0 || mark == my_mark :: else fi;
  assert(!(stands && row == version) || commits == commits_at_watch);
  locked = false
}

active proctype OtherWatcher() {
  d_step { if :: mark == 0 -> mark = ANOTHERS :: else fi }
}
