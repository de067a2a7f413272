# A character with a sprite, a few parts, an inventory and a path.
extends Node2D

signal acted(event)

var inventory = {}
var path = []
var journal = []


func _init(bits):
	name = "actor-%d" % bits
	position = Vector2(bits % 4096, (bits >> 12) % 4096)
	add_child(Sprite.new())
	for _part in bits % 4:
		add_child(Position2D.new())
	for slot in (bits >> 2) % 8:
		inventory["item-%d" % ((bits >> slot) % 500)] = {"count": slot, "tags": ["loot", slot]}
	for step in (bits >> 5) % 16:
		path.append(position + Vector2(step, step))
	add_to_group("team-%d" % (bits % 64))
	connect("acted", self, "record_event")


func act(frame):
	path.append(position + Vector2(frame, 1))
	position = path.pop_front()
	emit_signal("acted", {"frame": frame, "text": "%s carries %s" % [name, inventory.keys()]})
	return inventory.size() + journal.size()


func record_event(event):
	journal.append(event)
	if journal.size() > 4:
		journal.pop_front()
