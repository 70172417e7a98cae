//! Gathers a model's inputs from files and made-up shapes, and fits them to what the model declares.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use oarlock_executor::{Tensor, TensorView};
use oarlock_ir::{DType, Program, Scalar, Type};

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
}

fn parse_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("write it as NAME=FILE.npy")
}

fn parse_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let parse = |(name, sizes): (&str, &str)| {
        Some((name.into(), sizes.split_terminator(['x', ',']).map(|size| size.parse().ok()).collect::<Option<_>>()?))
    };
    text.rsplit_once('=').and_then(parse).ok_or("write it as NAME=1x128, or as NAME= for a scalar")
}

/// An input or an output as the model declares it.
pub struct Declared {
    pub name: String,
    pub ty: Type,
    pub has_default: bool,
}

pub fn declared(program: &Program) -> Vec<Declared> {
    let declare = |input: &oarlock_ir::Input| Declared {
        name: input.name.clone(),
        ty: program.ty(input.value).clone(),
        has_default: input.default.is_some(),
    };
    program.inputs().iter().map(declare).collect()
}

/// What the user gave for one input.
enum Given {
    Array(Tensor),
    Shape(Vec<usize>),
}

/// What the user gave, before the model is known.
pub struct Offered(IndexMap<String, Given>);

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
        Ok(Offered(given))
    }
}

impl Offered {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Asks for made-up values for every input, if none was given and the model fixes all their shapes.
    pub fn default_to_fixed_shapes(&mut self, declared: &[Declared]) {
        let fixed = |input: &Declared| {
            let dims = input.ty.dims()?;
            let own = &dims[..dims.len().saturating_sub(usize::from(input.ty.dtype() == DType::Char))];
            Some((input.name.clone(), Given::Shape(own.iter().copied().collect::<Option<_>>()?)))
        };
        if self.is_empty() {
            let all: Option<_> = declared.iter().filter(|input| !input.has_default).map(fixed).collect();
            self.0 = all.unwrap_or_default();
        }
    }

    /// The inputs in the types that the model declares. The executor checks their shapes.
    pub fn fit(mut self, declared: &[Declared], seed: u64) -> Result<Inputs> {
        self.check_names(declared)?;
        let (mut tensors, mut random) = (Vec::new(), fastrand::Rng::with_seed(seed));
        for Declared { name, ty, .. } in declared {
            let tensor = match self.0.swap_remove(name) {
                Some(Given::Array(array)) => fit_type(name, array, ty.dtype())?,
                Some(Given::Shape(shape)) => make_up(name, ty.dtype(), &shape, &mut random)?,
                None => continue,
            };
            tensors.push((name.clone(), tensor));
        }
        Ok(Inputs(tensors))
    }

    fn check_names(&self, declared: &[Declared]) -> Result<()> {
        let names: HashSet<_> = declared.iter().map(|input| &input.name).collect();
        let unknown = self.0.keys().filter(|name| !names.contains(name));
        let mut faults: Vec<_> = unknown.map(|name| format!("the model has no input {name:?}")).collect();
        let required = declared.iter().filter(|input| !input.has_default);
        let missing = required.clone().filter(|input| !self.has(&input.name));
        faults.extend(missing.map(|input| format!("input {:?} is missing", input.name)));
        let takes: Vec<_> = required.map(|input| format!("{:?} {}", input.name, input.ty)).collect();
        ensure!(
            faults.is_empty(),
            "{}\n  the model takes: {}\n  give each with --inputs IN.npz, --input NAME=FILE.npy or --shape NAME=1x128",
            faults.join("; "),
            if takes.is_empty() { "nothing".into() } else { takes.join(", ") }
        );
        Ok(())
    }
}

/// Converts between integer widths where no value changes. The same goes for narrowing to a type that NumPy lacks.
fn fit_type(name: &str, array: Tensor, wanted: DType) -> Result<Tensor> {
    let given = array.dtype();
    if given == wanted {
        return Ok(array);
    }
    let carrier = values::in_numpy(wanted);
    if !(given.is_integer() && carrier.is_integer() || given == carrier) {
        let numpy = npy::type_name(carrier).unwrap_or("float32");
        bail!(
            "input {name:?} is {given}, but the model takes {wanted}\n  convert it with .astype(\"{numpy}\") before saving"
        );
    }
    let converted = values::convert(&array, wanted)?;
    let pairs = values::numbers(&array).zip(values::numbers(&converted));
    if let Some((value, _)) = { pairs }.find(|(before, after)| before != after && !before.to_f64().is_nan()) {
        bail!("input {name:?} holds {value}, which does not fit the {wanted} that the model takes");
    }
    Ok(converted)
}

/// Ones are valid token ids, masks and lengths for most models, which random integers are not.
fn make_up(name: &str, dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> Result<Tensor> {
    if dtype == DType::Char {
        let ones = std::iter::repeat(Scalar::Int(b'1'.into()));
        output::tell(format!("note: input {name:?} is made up: {shape:?} of the string \"1\""));
        return values::collect(dtype, &[shape, &[1]].concat(), ones);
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
