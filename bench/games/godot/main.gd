# Loads, plays and unloads levels of scripted nodes, and prints a workload's report.
# Environment: SEED, SCALE, ACTOR_SCRIPT, PACED (1 for 60 frames per second) and MENU_SECONDS.
extends Node

const ACTOR_COUNT = 5000
const FRAME_USEC = 16667
# The runner deletes this file in HOME once it has sampled the process's memory.
const SAMPLE_REQUEST = "sample-request"

var Actor = load("res://%s.gd" % OS.get_environment("ACTOR_SCRIPT"))
var is_paced = OS.get_environment("PACED") == "1"
var random = RandomNumberGenerator.new()
var checksum = 0
var load_ms = 0.0
var frame_times = []
var deadline_usec = 0
var cpu_ns = 0


func _ready():
	random.seed = int(OS.get_environment("SEED"))
	var scale = float(OS.get_environment("SCALE"))
	var actor_count = int(ceil(ACTOR_COUNT * scale))
	# A paced level streams in for 8 s, at about 7 MiB/s, and then plays for 4 s more.
	var level_count = 2 if is_paced else 3
	var load_frame_count = int(ceil(480 * min(scale, 1))) if is_paced else 1
	var play_frame_count = int(ceil(240 * min(scale, 1))) if is_paced else 50
	for _level in level_count:
		yield(play_level(actor_count, load_frame_count, play_frame_count), "completed")
	frame_times.sort()
	var metrics = {
		"load_ms": load_ms / level_count,
		"p99_frame_ms": frame_times[int(0.99 * (frame_times.size() - 1))],
		"worst_frame_ms": frame_times.back(),
	}
	var menu_seconds = float(OS.get_environment("MENU_SECONDS"))
	if menu_seconds > 0:
		yield(show_menu(menu_seconds), "completed")
	print(to_json({"figures": metrics, "checksum": checksum}))
	get_tree().quit()


# The frame that unloads the level is not recorded, nor is one that loads all of it.
func play_level(actor_count, load_frame_count, play_frame_count):
	yield(get_tree(), "idle_frame")
	finish_frame()
	var level = Node2D.new()
	add_child(level)
	var squads = []
	for _squad in 1 + actor_count / 50:
		squads.append(Node2D.new())
		level.add_child(squads.back())

	var loaded_count = 0
	for frame in load_frame_count + play_frame_count:
		while loaded_count < min(actor_count, actor_count * (frame + 1.0) / load_frame_count):
			squads[loaded_count % squads.size()].add_child(Actor.new(random.randi()))
			loaded_count += 1
		var is_loading_whole_level = frame == 0 and not is_paced
		if not is_loading_whole_level:
			update_actors(squads, loaded_count, frame)
		yield(get_tree(), "idle_frame")
		var frame_ms = finish_frame()
		if frame < load_frame_count:
			load_ms += frame_ms
		if not is_loading_whole_level:
			frame_times.append(frame_ms)
	level.free()


# One actor in 20 acts, and one in 8 of those is replaced.
func update_actors(squads, actor_count, frame):
	var squad_count = int(min(squads.size(), actor_count))
	for _turn in 1 + actor_count / 20:
		var squad = squads[random.randi() % squad_count]
		var actor = squad.get_child(random.randi() % squad.get_child_count())
		checksum += actor.act(frame)
		if random.randi() % 8 == 0:
			actor.free()
			squad.add_child(Actor.new(random.randi()))


# Sleeps until the next frame, and returns this thread's CPU time since the last call, in ms.
# Even an unpaced frame sleeps for 1 us, because a context switch makes `schedstat` exact.
func finish_frame():
	var now_usec = OS.get_ticks_usec()
	deadline_usec = int(max(deadline_usec + (FRAME_USEC if is_paced else 0), now_usec + 1))
	OS.delay_usec(deadline_usec - now_usec)
	var schedstat = File.new()
	schedstat.open("/proc/thread-self/schedstat", File.READ)
	var previous_ns = cpu_ns
	cpu_ns = int(schedstat.get_line().split(" ")[0])
	return (cpu_ns - previous_ns) / 1e6


# Redraws a label 60 times a second for `seconds`, and then until the runner has sampled memory.
func show_menu(seconds):
	var label = Label.new()
	add_child(label)
	var request = File.new()
	var request_path = OS.get_environment("HOME").plus_file(SAMPLE_REQUEST)
	var end_msec = OS.get_ticks_msec() + 1000 * seconds
	var is_requested = false
	while not is_requested or request.file_exists(request_path):
		if not is_requested and OS.get_ticks_msec() >= end_msec:
			request.open(request_path, File.WRITE)
			request.close()
			is_requested = true
		label.text = "Press start: %d" % OS.get_ticks_msec()
		OS.delay_msec(16)
		yield(get_tree(), "idle_frame")
