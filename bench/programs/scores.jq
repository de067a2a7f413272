# Usage: jq -n --argjson seed SEED --argjson scale SCALE -f scores.jq
# Makes a log of matches, parses it back, and sums it up by player.

def random: (. + $seed) * 48271 % 2147483647 * 16807 % 2147483647;

[
  range(15000 * $scale)
  | random as $bits
  | {
      player: "player-\($bits % 3001)",
      map: "map-\($bits % 17)",
      score: ($bits % 1000),
      weapons: [range($bits % 5) | {name: "weapon-\(. + $bits % 13)", hits: .}]
    }
  | tojson
]
| map(fromjson)
| group_by(.player)
| map({
    player: .[0].player,
    score: (map(.score) | add),
    maps: (map(.map) | unique),
    weapons: ([.[].weapons[].name] | unique | join(","))
  })
| sort_by(-.score)
| .[:3]
