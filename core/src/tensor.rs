//! Tensors as users hold them: dense and row-major.

use std::{fmt, sync::Arc};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{BlobType, Result, Shape, bail, ensure, memory, spool::Spool};

/// Smaller tensors are not worth a file.
const SMALLEST_SPOOLED: usize = 64 << 10;

/// A number type that a [`Tensor`] can hold.
pub trait Element: bytemuck::Pod + Send + Sync + private::Stored {
    /// The name of this type at run time.
    const DTYPE: DType;
}

mod private {
    pub trait Stored: Sized {
        fn wrap(values: Vec<Self>) -> super::Values;
    }
}

/// Declares each element type once: its variant, its Rust type, and its conversions with `f64`.
macro_rules! elements {
    ($($doc:literal $variant:ident: $type:ident, $widen:expr, $narrow:expr;)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)+
        }

        impl DType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),+];

            /// Bytes per element.
            pub fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)+ }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => stringify!($type),)+ })
            }
        }

        #[derive(Clone)]
        pub enum Values {
            $($variant(Vec<$type>),)+
            Spooled(DType, Arc<Spool>),
        }

        impl Values {
            fn zeros(dtype: DType, len: usize) -> Result<Self> {
                Ok(match dtype { $(DType::$variant => Self::$variant(memory::zeros(len)?),)+ })
            }

            fn dtype(&self) -> DType {
                match self {
                    $(Self::$variant(_) => DType::$variant,)+
                    Self::Spooled(dtype, _) => *dtype,
                }
            }

            fn bytes(&self) -> &[u8] {
                match self {
                    $(Self::$variant(values) => bytemuck::cast_slice(values),)+
                    Self::Spooled(_, spool) => spool.bytes(),
                }
            }

            fn bytes_mut(&mut self) -> &mut [u8] {
                match self {
                    $(Self::$variant(values) => bytemuck::cast_slice_mut(values),)+
                    $(Self::Spooled(DType::$variant, spool) => {
                        *self = Self::$variant(bytemuck::cast_slice(spool.bytes()).to_vec());
                        self.bytes_mut()
                    })+
                }
            }

            fn get(&self, index: usize) -> f64 {
                match self {
                    $(Self::$variant(values) => $widen(values[index]),)+
                    $(Self::Spooled(DType::$variant, spool) => {
                        $widen(bytemuck::cast_slice::<u8, $type>(spool.bytes())[index])
                    })+
                }
            }

            fn from_fn(dtype: DType, len: usize, mut value: impl FnMut(usize) -> f64) -> Result<Self> {
                Ok(match dtype {
                    $(DType::$variant => {
                        let mut values = memory::zeros::<$type>(len)?;
                        values.iter_mut().enumerate().for_each(|(i, v)| *v = $narrow(value(i)));
                        Self::$variant(values)
                    })+
                })
            }
        }

        $(impl Element for $type {
            const DTYPE: DType = DType::$variant;
        }

        impl private::Stored for $type {
            fn wrap(values: Vec<Self>) -> Values {
                Values::$variant(values)
            }
        })+
    };
}

elements! {
    "32-bit floats, which networks compute in." F32: f32, f64::from, |v| v as f32;
    "64-bit floats." F64: f64, f64::from, f64::from;
    "IEEE half-precision floats." F16: f16, f16::to_f64, f16::from_f64;
    "Brain floats: the upper half of an `f32`." BF16: bf16, bf16::to_f64, bf16::from_f64;
    "64-bit integers, for labels and counters." I64: i64, |v| v as f64, |v| v as i64;
    "Bytes, for pixels." U8: u8, f64::from, |v| v as u8;
}

impl DType {
    /// Whether values of this type can have a gradient.
    pub fn is_float(self) -> bool {
        !matches!(self, Self::I64 | Self::U8)
    }

    /// Whether this is a float of 16 bits.
    #[doc(hidden)]
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }
}

/// An n-dimensional array in row-major order. Clones share their values until one is changed.
#[derive(Clone)]
pub struct Tensor {
    dims: Vec<usize>,
    values: Arc<Values>,
}

impl Tensor {
    /// Takes `values` as a tensor of these dimensions.
    pub fn new<T: Element>(dims: &[usize], values: Vec<T>) -> Result<Self> {
        let len = Shape::from(dims).elements(0)?;
        ensure!(len == values.len(), "shape {dims:?} holds {len} values, not {}", values.len());
        Ok(Self { dims: dims.to_vec(), values: Arc::new(T::wrap(values)) })
    }

    /// A tensor of one value and no dimensions.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self { dims: Vec::new(), values: Arc::new(T::wrap(vec![value])) }
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, dims: &[usize]) -> Result<Self> {
        let values = Values::zeros(dtype, Shape::from(dims).elements(0)?)?;
        Ok(Self { dims: dims.to_vec(), values: Arc::new(values) })
    }

    /// A tensor whose `i`th value in row-major order is `value(i)`, rounded to `dtype`.
    pub fn from_fn(dtype: DType, dims: &[usize], value: impl FnMut(usize) -> f64) -> Result<Self> {
        let values = Values::from_fn(dtype, Shape::from(dims).elements(0)?, value)?;
        Ok(Self { dims: dims.to_vec(), values: Arc::new(values) })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
    }

    /// The size of each dimension.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes().len() / self.dtype().size()
    }

    /// Whether some dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The values, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        if self.dtype() != T::DTYPE {
            bail!("the tensor holds {}, not {}", self.dtype(), T::DTYPE);
        }
        Ok(bytemuck::cast_slice(self.bytes()))
    }

    /// Every value in row-major order, whatever its type.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = f64> + '_ {
        (0..self.len()).map(|index| self.values.get(index))
    }

    /// The values as little-endian bytes.
    pub fn bytes(&self) -> &[u8] {
        self.values.bytes()
    }

    /// The values as little-endian bytes, to be changed.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        Arc::make_mut(&mut self.values).bytes_mut()
    }

    /// The same values, rounded to another type.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let cast =
            self.read(|_| Self::from_fn(dtype, &self.dims, |index| self.values.get(index)))?;
        Ok(if self.is_spooled() { cast.spooled_if_possible() } else { cast })
    }

    /// The same values under other dimensions.
    pub fn reshape(self, dims: &[usize]) -> Result<Self> {
        let fits = Shape::from(dims).elements(0)? == self.len();
        ensure!(fits, "shape {:?} cannot be seen as {dims:?}", self.dims);
        Ok(Self { dims: dims.to_vec(), ..self })
    }

    /// Whether no value is NaN or infinite.
    pub fn is_finite(&self) -> bool {
        self.read(|_| match self.values::<f32>() {
            Ok(values) => values.iter().fold(true, |all, value| all & value.is_finite()),
            Err(_) => self.iter().all(f64::is_finite),
        })
    }

    /// The element type and shape together.
    pub fn ty(&self) -> BlobType {
        BlobType::new(self.dtype(), self.dims())
    }
}

/// A spooled tensor keeps its values in a temporary file, and otherwise behaves as any other.
#[doc(hidden)]
impl Tensor {
    /// The same values in a temporary file, unless they are few.
    pub fn spooled(&self) -> Result<Self> {
        if self.is_spooled() || self.bytes().len() < SMALLEST_SPOOLED {
            return Ok(self.clone());
        }
        let values = Values::Spooled(self.dtype(), Spool::holding(self.bytes())?.into());
        Ok(Self { dims: self.dims.clone(), values: Arc::new(values) })
    }

    /// For those who would only like to save memory, and must also work without a temporary folder.
    pub(crate) fn spooled_if_possible(self) -> Self {
        self.spooled().unwrap_or(self)
    }

    /// Whether the values lie in a temporary file.
    pub fn is_spooled(&self) -> bool {
        matches!(*self.values, Values::Spooled(..))
    }

    /// Lends the [`bytes`](Self::bytes). A spooled tensor then gives back the memory that they took.
    pub fn read<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> T {
        let result = reader(self.bytes());
        if let Values::Spooled(_, spool) = &*self.values {
            spool.evict();
        }
        result
    }
}

/// Tensors are equal when they have the same type, dimensions and bits.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype() == other.dtype() && self.dims == other.dims && self.bytes() == other.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let first: Vec<f64> = self.iter().take(SHOWN).collect();
        write!(f, "{} {first:?}{}", self.ty(), if self.len() > SHOWN { "…" } else { "" })
    }
}
