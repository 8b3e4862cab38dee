-- Goes before every script. Each argument is read once, in order, under the name that Rust gives
-- it. Debug builds compare the names; src/redis/script.rs has the rules.

-- The first is the script's name, for SLOWLOG.
local last_read = 1

local function argument()
  last_read = last_read + 1
  return ARGV[last_read]
end

local function has_arguments()
  return last_read < #ARGV
end

local CHANNEL = argument('channel')

