//! Gathers a model's inputs from files and made-up shapes, and fits them to what the model declares.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use indexmap::IndexMap;
use oarlock_executor::{Declaration, Interface, Tensor, TensorView, Value, ValueKind};
use oarlock_ir::{DType, Scalar};

use crate::dimensions::{Sizes, parse_size_of_name};
use crate::{npy, output, values};

/// The flags that give inputs.
#[derive(clap::Args)]
#[command(next_help_heading = "Inputs")]
pub struct InputArgs {
    /// Inputs by name, as numpy.savez writes them
    #[arg(long, value_name = "IN.npz")]
    inputs: Vec<PathBuf>,
    /// One input, as numpy.save writes it; replaces one of that name in --inputs
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = parse_file)]
    input: Vec<(String, PathBuf)>,
    /// A made-up input of this shape: seeded floats from 0 to 1, or ones for other types
    #[arg(long, value_name = "NAME=1x128", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,
    /// The size of the axes that the model calls NAME; every input that is not given is then made up
    #[arg(long, value_name = "NAME=SIZE", value_parser = parse_size_of_name)]
    dim: Vec<(String, usize)>,
}

fn parse_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("write it as NAME=FILE.npy")
}

fn parse_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    const HOW: &str = "write it as NAME=1x128, or as NAME= for a scalar";
    let (name, sizes) = text.rsplit_once('=').ok_or(HOW)?;
    let shape: Result<_, _> = sizes.split_terminator(['x', ',']).map(str::parse).collect();
    Ok((name.into(), shape.map_err(|_| HOW)?))
}

/// What the command calls an item of a sequence.
pub fn item_name(sequence: &str, position: usize) -> String {
    format!("{sequence}[{position}]")
}

/// The name under which an input, or the first item of one that is a sequence, is given.
pub fn first_name(input: &Declaration) -> String {
    if input.kind == ValueKind::Sequence { item_name(&input.name, 0) } else { input.name.clone() }
}

/// The inputs that cannot be left out.
pub fn required(interface: &Interface) -> impl Iterator<Item = &Declaration> {
    interface.inputs().filter(|input| !input.has_default && !input.is_optional)
}

/// What the user gave for one input.
enum Given {
    Array(Tensor),
    Shape(Vec<usize>),
}

impl Given {
    fn shape(&self) -> &[usize] {
        match self {
            Self::Array(array) => values::shape_of(array),
            Self::Shape(shape) => shape,
        }
    }

    fn to_tensor(&self, name: &str, dtype: DType, random: &mut fastrand::Rng) -> Result<Tensor> {
        match self {
            Self::Array(array) => fit_type(name, array, dtype),
            Self::Shape(shape) => make_up(name, dtype, shape, random),
        }
    }
}

/// What the user gave, before the model is known.
pub struct Offered {
    given: IndexMap<String, Given>,
    sizes: Sizes,
}

impl InputArgs {
    /// Reads the files.
    pub fn read(&self) -> Result<Offered> {
        let mut given = IndexMap::new();
        for path in &self.inputs {
            given.extend(npy::load_archive(path)?.into_iter().map(|(name, array)| (name, Given::Array(array))));
        }
        for (name, path) in &self.input {
            given.insert(name.clone(), Given::Array(npy::load(path)?));
        }
        given.extend(self.shape.iter().map(|(name, shape)| (name.clone(), Given::Shape(shape.clone()))));
        Ok(Offered { given, sizes: Sizes::new(&self.dim) })
    }
}

impl Offered {
    /// Whether an input is given, as a tensor or by its items.
    pub fn has(&self, input: &Declaration) -> bool {
        self.given.contains_key(&input.name) || self.given.contains_key(&first_name(input))
    }

    pub fn is_empty(&self) -> bool {
        self.given.is_empty() && self.sizes.is_empty()
    }

    /// Asks for made-up values for every input, if none was given and the model fixes all their shapes.
    pub fn default_to_fixed_shapes(&mut self, interface: &Interface) {
        if self.is_empty() && required(interface).all(|input| self.sizes.shape_of(input).is_some()) {
            self.make_up_the_rest(interface);
        }
    }

    /// Asks for made-up values for each input that is not given, and whose shape follows from the names of its axes.
    fn make_up_the_rest(&mut self, interface: &Interface) {
        for input in interface.inputs() {
            if let Some(given) = self.given.get(&first_name(input)) {
                self.sizes.learn(input, given.shape());
            }
        }
        for input in required(interface) {
            if !self.has(input)
                && let Some(shape) = self.sizes.shape_of(input)
            {
                self.given.insert(first_name(input), Given::Shape(shape));
            }
        }
    }

    /// The names of the items that are given for a sequence, from the first on.
    fn item_names<'a>(&'a self, input: &'a Declaration) -> impl Iterator<Item = String> {
        let names = (0..).map(|position| item_name(&input.name, position));
        names.take_while(|name| input.kind == ValueKind::Sequence && self.given.contains_key(name))
    }

    /// The inputs in the types that the model declares. The executor checks their shapes.
    pub fn fit(mut self, interface: &Interface, seed: u64) -> Result<Inputs> {
        if !self.sizes.is_empty() {
            self.sizes.check_names(interface)?;
            self.make_up_the_rest(interface);
        }
        self.check_names(interface)?;

        let mut random = fastrand::Rng::with_seed(seed);
        let mut tensors = IndexMap::new();
        for port in interface.input_ports() {
            if let Some(given) = self.given.get(&port.name) {
                tensors.insert(&port.name, given.to_tensor(&port.name, port.ty.dtype(), &mut random)?);
            }
        }
        let mut values = Vec::new();
        for input in interface.inputs().filter(|input| input.kind == ValueKind::Map) {
            let parts: Vec<_> = input.tensor_names().collect();
            let (Some(entries), Some(keys)) = (tensors.shift_remove(&parts[0]), tensors.shift_remove(&parts[1])) else {
                bail!(
                    "input {:?} is a {input}\n  give its values under that name, and its keys as {:?}",
                    parts[0],
                    parts[1]
                );
            };
            values.push((&input.name, Value::Map { keys, values: entries }));
        }
        values.extend(tensors.into_iter().map(|(name, tensor)| (name, Value::Tensor(tensor))));
        for input in interface.inputs() {
            let item = |name: String| self.given[&name].to_tensor(&name, input.dtype, &mut random);
            let items: Vec<Tensor> = self.item_names(input).map(item).collect::<Result<_>>()?;
            if !items.is_empty() {
                values.push((&input.name, Value::Sequence(items)));
            }
        }
        Ok(Inputs(interface.split_inputs(values)?))
    }

    fn check_names(&self, interface: &Interface) -> Result<()> {
        let mut known = HashSet::new();
        for input in interface.inputs() {
            known.extend(input.tensor_names().chain(self.item_names(input)));
        }
        let unknown = self.given.keys().filter(|&name| !known.contains(name));
        let mut faults: Vec<_> = unknown.map(|name| format!("the model has no input {name:?}")).collect();
        let missing: Vec<_> = required(interface).filter(|input| !self.has(input)).collect();
        faults.extend(missing.iter().map(|input| format!("input {:?} is missing", input.name)));
        if faults.is_empty() {
            return Ok(());
        }

        let takes = interface.inputs().filter(|input| !input.has_default);
        let takes: Vec<_> = takes.map(|input| format!("{:?} {input}", input.name)).collect();
        let takes = if takes.is_empty() { "nothing".into() } else { takes.join(", ") };
        let mut advice = "give each with --inputs IN.npz, --input NAME=FILE.npy or --shape NAME=1x128".to_owned();
        let flags = self.sizes.lacking_flags(missing.into_iter());
        if !flags.is_empty() {
            advice += &format!("\n  to have the missing ones made up, add {}", flags.join(" "));
        }
        bail!("{}\n  the model takes: {takes}\n  {advice}", faults.join("; "))
    }
}

/// Converts between integer widths where no value changes. The same goes for narrowing to a type that NumPy lacks.
fn fit_type(name: &str, array: &Tensor, wanted: DType) -> Result<Tensor> {
    // A run converts strings if it wants them in the other layout.
    if array.dtype() == wanted || (array.dtype().is_text() && wanted.is_text()) {
        return Ok(array.clone());
    }
    let given = values::type_of(array).dtype();
    let wanted = if wanted.is_text() { DType::Char } else { wanted };
    let carrier = values::in_numpy(wanted);
    if !(given.is_integer() && carrier.is_integer() || given == carrier) {
        let numpy = npy::type_name(carrier).unwrap_or("float32");
        bail!(
            "input {name:?} is {given}, but the model takes {wanted}\n  convert it with .astype(\"{numpy}\") before saving"
        );
    }
    let converted = values::convert(array, wanted)?;
    for (before, after) in values::numbers(array).zip(values::numbers(&converted)) {
        if before != after && !before.to_f64().is_nan() {
            bail!("input {name:?} holds {before}, which does not fit the {wanted} that the model takes");
        }
    }
    Ok(converted)
}

/// Ones are valid token ids, masks and lengths for most models, which random integers are not.
fn make_up(name: &str, dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> Result<Tensor> {
    if dtype.is_text() {
        let ones = std::iter::repeat(Scalar::Int(b'1'.into()));
        output::tell(format!("note: input {name:?} is made up: {shape:?} of the string \"1\""));
        return Ok(values::collect(DType::Char, &[shape, &[1]].concat(), ones)?.view().to_strings_as(dtype)?);
    }
    let element = || if dtype.is_float() { Scalar::Float(random.f32().into()) } else { Scalar::Int(1) };
    let tensor = values::collect(dtype, shape, std::iter::repeat_with(element))?;
    let contents = if dtype.is_float() { "random values from 0 to 1" } else { "ones" };
    output::tell(format!("note: input {name:?} is made up: {} of {contents}", values::type_of(&tensor)));
    Ok(tensor)
}

/// Inputs that are ready for a run.
pub struct Inputs(pub Vec<(String, Tensor)>);

impl Inputs {
    pub fn views(&self) -> impl Iterator<Item = (&str, TensorView<'_>)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor.view()))
    }
}
