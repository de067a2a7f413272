# The held-out actor: a 3D vehicle with wheels, cargo in packed arrays and a log of text.
extends Spatial

var cargo = []
var route = PoolVector3Array()
var history = ""


func _init(bits):
	translation = Vector3(bits % 512, 0, (bits >> 9) % 512)
	for wheel in 1 + bits % 3:
		var mount = Position3D.new()
		mount.name = "wheel-%d" % wheel
		mount.set_meta("wear", [bits % 100, wheel])
		add_child(mount)
	for crate in (bits >> 3) % 6:
		cargo.append(("ore,".repeat(1 + (bits >> crate) % 9) + str(crate)).split(","))
	route.resize(4 + (bits >> 7) % 60)


func act(frame):
	translate(Vector3.FORWARD)
	route.append(translation)
	history = (history + to_json({"frame": frame, "cargo": cargo})).right(history.length() / 2)
	return route.size() + history.length()
