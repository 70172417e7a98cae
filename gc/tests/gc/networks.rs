//! The fast mode on the buffer patterns of common networks, and on graphs too large for anything quadratic.

use oarlock_gc::{Buffers, Options, Order, Plan};

#[derive(Default)]
struct Network {
    buffers: Buffers,
    sizes: Vec<usize>,
    tasks: usize,
    in_place: bool,
}

impl Network {
    fn layer(&mut self, inputs: &[usize], size: usize) -> usize {
        let output = self.buffers.add(size, 4);
        self.sizes.push(size);
        inputs.iter().for_each(|&input| self.buffers.read(self.tasks, input));
        self.buffers.write(self.tasks, output);
        self.tasks += 1;
        output
    }

    fn convolution(&mut self, input: usize, size: usize) -> usize {
        let scratch = (self.sizes[input] / 3).min(1 << 19);
        self.buffers.add_scratch(self.tasks, scratch, 4);
        self.sizes.push(scratch);
        self.layer(&[input], size)
    }

    fn element_wise(&mut self, inputs: &[usize]) -> usize {
        let output = self.layer(inputs, self.sizes[inputs[0]]);
        for &input in inputs.iter().filter(|_| self.in_place) {
            self.buffers.offer_in_place(self.tasks - 1, input, output);
        }
        output
    }

    /// Returns the output of each stage.
    fn resnet(&mut self, unit: usize) -> Vec<usize> {
        let image = self.layer(&[], 3 * unit);
        let stem = self.convolution(image, 16 * unit);
        let mut value = self.layer(&[stem], 4 * unit);
        let mut stages = Vec::new();
        for (stage, blocks) in [3, 4, 6, 3].into_iter().enumerate() {
            let size = (16 * unit) >> stage;
            for block in 0..blocks {
                let narrow = self.convolution(value, if block == 0 && stage > 0 { size } else { size / 4 });
                let middle = self.convolution(narrow, size / 4);
                let wide = self.convolution(middle, size);
                let shortcut = if block == 0 { self.convolution(value, size) } else { value };
                value = self.element_wise(&[wide, shortcut]);
            }
            stages.push(value);
        }
        stages
    }

    fn pyramid(&mut self, unit: usize) {
        let stages = self.resnet(unit);
        let size = |level: usize| (24 * unit) >> (2 * level);
        let mut levels: Vec<usize> = (0..4).map(|level| self.convolution(stages[level], size(level))).collect();
        for level in (0..3).rev() {
            let enlarged = self.layer(&[levels[level + 1]], size(level));
            levels[level] = self.element_wise(&[levels[level], enlarged]);
        }
        let heads: Vec<usize> = (0..4).map(|level| self.convolution(levels[level], size(level) / 4)).collect();
        let parts: Vec<usize> = heads.iter().map(|&head| self.layer(&[head], size(0) / 4)).collect();
        let joined = self.layer(&parts, size(0));
        self.convolution(joined, size(0) / 4);
    }

    fn transformer(&mut self, tokens: usize) {
        let hidden = tokens * 384 * 4;
        let scores = 12 * tokens * tokens * 4;
        let mask = self.layer(&[], tokens * 4);
        let mut value = self.layer(&[], hidden);
        for _ in 0..6 {
            let normal = self.layer(&[value], hidden);
            let [query, key, content] = [(); 3].map(|()| self.layer(&[normal], hidden));
            let logits = self.layer(&[query, key], scores);
            let weights = self.element_wise(&[logits, mask]);
            let attended = self.layer(&[weights, content], hidden);
            let projected = self.layer(&[attended], hidden);
            value = self.element_wise(&[projected, value]);
            let normal = self.layer(&[value], hidden);
            let wide = self.layer(&[normal], 4 * hidden);
            let activated = self.element_wise(&[wide]);
            let narrow = self.layer(&[activated], hidden);
            value = self.element_wise(&[narrow, value]);
        }
    }

    fn vocoder(&mut self, unit: usize) {
        let mut value = self.layer(&[], unit);
        for size in [4 * unit, 16 * unit, 32 * unit] {
            let enlarged = self.convolution(value, size);
            let branches = [(); 3].map(|()| {
                (0..2).fold(enlarged, |input, _| {
                    let activated = self.element_wise(&[input]);
                    let filtered = self.convolution(activated, size);
                    self.element_wise(&[filtered, input])
                })
            });
            value = self.element_wise(&branches);
        }
    }

    fn plan(&self, order: &Order) -> Plan {
        let plan = self.buffers.plan(order, Options::default().alignment(64)).unwrap();
        assert_eq!(plan.check(&self.buffers, order), Ok(()));
        plan
    }
}

#[test]
fn the_arena_is_within_two_percent_of_the_bound() {
    type Build = fn(&mut Network, usize);
    let families: [(&str, Build); 4] = [
        ("resnet", |network, scale| drop(network.resnet(scale * 784))),
        ("pyramid", |network, scale| network.pyramid(scale * 1024)),
        ("transformer", Network::transformer),
        ("vocoder", |network, scale| network.vocoder(scale * 1000)),
    ];
    for (name, build) in families {
        for (scale, in_place) in (1..400).step_by(19).flat_map(|scale| [(scale, false), (scale, true)]) {
            let mut network = Network { in_place, ..Network::default() };
            build(&mut network, scale);
            let plan = network.plan(&Order::program(network.tasks));
            let arena = plan.arena_size();
            let bound = plan.lower_bound();
            assert!(arena <= bound + bound / 50, "{name} at {scale}, in place {in_place}: {arena} for {bound}");
        }
    }
}

#[test]
fn a_long_chain_of_mixed_sizes_meets_the_bound() {
    let mut network = Network::default();
    let first = network.layer(&[], 64);
    (0..20_000_usize).fold(first, |value, layer| network.layer(&[value], 64 + layer * layer % 1009 * 64));
    let plan = network.plan(&Order::program(network.tasks));
    assert_eq!(plan.arena_size(), plan.lower_bound());
}

#[test]
fn a_long_chain_in_place_needs_one_buffer() {
    let mut network = Network { in_place: true, ..Network::default() };
    let first = network.layer(&[], 64);
    (0..50_000).fold(first, |value, _| network.element_wise(&[value]));
    assert_eq!(network.plan(&Order::program(network.tasks)).arena_size(), 64);
}

#[test]
fn lanes_that_never_meet_still_reuse_their_own_bytes() {
    const LENGTH: usize = 10_000;
    let mut network = Network::default();
    for _ in 0..3 {
        let first = network.layer(&[], 64);
        (1..LENGTH).fold(first, |value, _| network.layer(&[value], 64));
    }
    let sequence: Vec<usize> = (0..network.tasks).collect();
    let same_lane = |first: usize, second: usize| first < second && first / LENGTH == second / LENGTH;
    let order = Order::lanes(&sequence, |task| task / LENGTH, same_lane).unwrap();
    let plan = network.plan(&order);
    assert_eq!((plan.arena_size(), plan.lower_bound()), (3 * 128, 128));
    network.buffers.fix_offset(LENGTH + 5, 64).unwrap();
    assert!(network.plan(&order).arena_size() <= 4 * 128);
}

#[test]
fn deeply_nested_concatenations_become_one_buffer() {
    const DEPTH: usize = 20_000;
    let mut network = Network::default();
    let mut whole = network.layer(&[], 64);
    for parts in 2..=DEPTH {
        let part = network.layer(&[], 64);
        let larger = network.buffers.add(64 * parts, 4);
        assert!(network.buffers.offer_inside(whole, larger, 0));
        assert!(network.buffers.offer_inside(part, larger, 64 * (parts - 1)));
        whole = larger;
    }
    assert_eq!(network.plan(&Order::program(network.tasks)).arena_size(), 64 * DEPTH);
}
