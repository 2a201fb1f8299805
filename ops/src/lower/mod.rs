//! Lowering: what an op is in terms of primitives.
//!
//! An op gets a [`Value`] for each input, and gives one for each output. A value is a view of some
//! memory, so an op that only rearranges elements adds nothing to the graph. The primitives that
//! need their operands in some order ask for it, and only then is anything copied.

mod loops;
mod value;

use purine_core::{
    BlobId, BlobType, DType, Device, Graph, Layout, Result, Site, View,
    primitive::{Primitive, Work},
};
use smallvec::SmallVec;
pub(crate) use value::Value;

/// Adds the primitives of one op to the lowered graph.
pub(crate) struct Lowering<'a> {
    pub graph: &'a mut Graph,
    pub site: Site,
    /// The 16-bit type that the op's device multiplies in, if it does.
    pub half: Option<DType>,
}

impl Lowering<'_> {
    /// Adds a primitive.
    pub fn emit(
        &mut self,
        work: Work,
        inputs: &[BlobId],
        outputs: Vec<BlobType>,
    ) -> Result<SmallVec<[BlobId; 2]>> {
        self.graph.apply_many(Primitive::new(work, outputs), inputs, &self.site)
    }

    /// Adds a primitive whose one output lies densely, with its axes in `order`.
    pub fn emit_dense(
        &mut self,
        work: Work,
        inputs: &[BlobId],
        output: BlobType,
        order: &[usize],
    ) -> Result<Value> {
        let blob = self.emit(work, inputs, vec![output.clone()])?[0];
        Ok(Value::dense(blob, output, order))
    }

    /// A blob of `dtype` that holds just a value's elements, with the axes in `order`. Its shape may
    /// be another.
    pub fn dense(&mut self, x: &Value, dtype: DType, order: &[usize]) -> Result<BlobId> {
        let elements = |ty: &BlobType| purine_core::Extent::of(&ty.shape);
        let fits = |&blob: &BlobId| {
            let stored = &self.graph[blob].ty;
            stored.dtype == dtype
                && elements(stored) == elements(&x.ty)
                && x.view == View::dense(&x.ty.shape, order)
        };
        match x.blob().filter(fits) {
            Some(blob) => Ok(blob),
            None => self.copy(x, dtype, order),
        }
    }

    /// [`dense`](Self::dense), with the channels last.
    pub fn images(&mut self, x: &Value, dtype: DType) -> Result<BlobId> {
        self.dense(x, dtype, &Layout::ChannelsLast.order(&x.ty.shape))
    }

    /// [`dense`](Self::dense), with the value's very type, for readers that are not primitives.
    pub fn exact(&mut self, x: &Value, order: &[usize]) -> Result<BlobId> {
        let blob = self.dense(x, x.ty.dtype, order)?;
        if self.graph[blob].ty == x.ty { Ok(blob) } else { self.copy(x, x.ty.dtype, order) }
    }

    /// The type that a product takes its factors in: 16 bits if both were rounded to them.
    pub fn factor_type(&self, factors: &[Value]) -> DType {
        let all_are = |&half: &DType| factors.iter().all(|factor| factor.stored() == half);
        self.half.filter(all_are).unwrap_or(DType::F32)
    }

    /// The type of a filter's gradient. A GPU's library gives that of the factors, and a CPU its sums.
    pub fn filter_grad_type(&self, factors: DType) -> DType {
        if matches!(self.site.place.device, Device::Gpu(_)) { factors } else { DType::F32 }
    }
}
