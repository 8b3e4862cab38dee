-- A script runs with these files in front of it, so their top-level locals are its globals.
local shared = {
  'src/store/lua/cluster.lua',
  'src/store/lua/arguments.lua',
  'src/store/lua/prelude.lua',
  'src/follower/lua/leadership.lua',
  'src/engine/aside/lua/ledger.lua',
  'src/engine/aside/lua/aside_misses.lua',
  'src/engine/write_behind/lua/queue.lua',
}

std = 'lua51'
read_globals = { 'KEYS', 'ARGV', 'redis', 'cmsgpack', 'holds' }
globals = {}

for _, path in ipairs(shared) do
  local own = {}
  for line in io.lines(path) do
    local names = line:match('^local function ([%w_]+)') or line:match('^local ([%w_, ]+)') or ''
    for name in names:gmatch('[%w_]+') do
      globals[#globals + 1] = name
      own[#own + 1] = '[23][1234]1/' .. name
    end
  end
  files[path] = { ignore = own }
end
