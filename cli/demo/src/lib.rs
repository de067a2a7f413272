//! The game that `tinymemmgr demo` measures: a simulation without graphics, seeded so that every
//! run makes the same allocations.
//!
//! A loader thread builds each level from assets of 16 KiB to 4 MiB and from small entities. The
//! main thread plays and unloads it, and keeps a few entities as saved progress. A menu then runs
//! at 60 Hz. Loading screens are not timed as frames.
//!
//! This is a crate of its own so that it is optimized like a game, even when the command is not.

use std::collections::HashMap;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

/// The number of entities in each level.
const LEVEL_SIZES: [usize; 3] = [20_000, 50_000, 30_000];
const ASSET_BYTES_PER_ENTITY: usize = 512;
const FRAMES_PER_LEVEL: usize = 30;
/// Each frame updates one entity in this many, as an engine does for distant objects.
const UPDATE_STRIDE: usize = 8;
const RESPAWNS_PER_FRAME: usize = 200;
/// One entity in this many outlives its level.
const SURVIVOR_STRIDE: usize = 500;
const MENU_FRAMES: u32 = 90;
const MENU_FRAME_PERIOD: Duration = Duration::from_micros(16_667);

/// The state of a game that has reached the end of its menu.
pub struct Session {
    /// The time of each frame's work, without the wait for the next refresh.
    pub frame_times: Vec<Duration>,
    saved_entities: Vec<Entity>,
}

struct Entity {
    name: String,
    position: [f32; 2],
    waypoints: Vec<[f32; 2]>,
    /// Script state, inventory and the like: 16 to 160 bytes each, and up to 2 KiB for 1 in 16.
    components: Vec<Vec<u8>>,
}

struct Level {
    entities: Vec<Entity>,
    assets: Vec<Vec<u8>>,
}

pub fn play() -> Session {
    let mut random = Rng::with_seed(1);
    let mut session = Session { frame_times: Vec::new(), saved_entities: Vec::new() };
    for entity_count in LEVEL_SIZES {
        let seed = random.u64(..);
        let loader = thread::spawn(move || Level::load(entity_count, &mut Rng::with_seed(seed)));
        let mut level = loader.join().expect("loading a level does not panic");
        for frame_index in 0..FRAMES_PER_LEVEL {
            let started_at = Instant::now();
            level.run_frame(frame_index, &mut random);
            session.frame_times.push(started_at.elapsed());
        }
        session.saved_entities.extend(level.entities.into_iter().step_by(SURVIVOR_STRIDE));
    }
    let opened_at = Instant::now();
    for frame_number in 1..=MENU_FRAMES {
        let started_at = Instant::now();
        let format_label = |it: &Entity| format!("{}: {} items", it.name, it.components.len());
        black_box(session.saved_entities.iter().map(format_label).collect::<Vec<_>>());
        session.frame_times.push(started_at.elapsed());
        thread::sleep((MENU_FRAME_PERIOD * frame_number).saturating_sub(opened_at.elapsed()));
    }
    session
}

impl Level {
    fn load(entity_count: usize, random: &mut Rng) -> Self {
        let (mut level, mut asset_bytes) = (Self { entities: Vec::new(), assets: Vec::new() }, 0);
        for index in 0..entity_count {
            level.entities.push(Entity::spawn(random));
            if asset_bytes < index * ASSET_BYTES_PER_ENTITY {
                // Each asset is decompressed from a temporary buffer of a quarter of its size.
                let file = vec![random.u8(1..); (4 << 10) << random.u32(0..=8)];
                asset_bytes += 4 * file.len();
                level.assets.push(file.repeat(4));
            }
        }
        level
    }

    /// Moves entities, sorts them into a spatial grid, builds a draw list, and respawns some.
    fn run_frame(&mut self, frame_index: usize, random: &mut Rng) {
        let mut grid: HashMap<[i32; 2], Vec<usize>> = HashMap::new();
        let entities = self.entities.iter_mut().enumerate();
        for (index, entity) in entities.skip(frame_index % UPDATE_STRIDE).step_by(UPDATE_STRIDE) {
            entity.update(random);
            grid.entry(entity.position.map(|it| it as i32 / 32)).or_default().push(index);
        }
        let mut draw_list: Vec<_> = grid.into_values().flatten().collect();
        draw_list.sort_unstable_by_key(|index| index % self.assets.len());
        black_box(draw_list);
        for _ in 0..RESPAWNS_PER_FRAME {
            let index = random.usize(..self.entities.len());
            self.entities[index] = Entity::spawn(random);
        }
    }
}

impl Entity {
    fn spawn(random: &mut Rng) -> Self {
        let create_component = |random: &mut Rng| {
            let max_bytes = if random.u8(..16) == 0 { 2048 } else { 160 };
            vec![1; random.usize(16..max_bytes)]
        };
        Self {
            name: format!("entity-{}", random.u32(..)),
            position: pick_point(random),
            waypoints: Vec::new(),
            components: (0..random.usize(1..6)).map(|_| create_component(random)).collect(),
        }
    }

    fn update(&mut self, random: &mut Rng) {
        match self.waypoints.pop() {
            Some(target) => self.position = [0, 1].map(|i| self.position[i].midpoint(target[i])),
            None => self.waypoints = (0..random.usize(1..8)).map(|_| pick_point(random)).collect(),
        }
        self.components.iter_mut().for_each(|state| state[0] = state[0].wrapping_add(1));
    }
}

fn pick_point(random: &mut Rng) -> [f32; 2] {
    [random.f32() * 1024.0, random.f32() * 1024.0]
}
