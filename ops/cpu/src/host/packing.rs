//! Weights that stay as they are, put once into the form that a product or a convolution reads.

use purine_core::{
    DType, Extent, Result,
    primitive::{Convolution, Form, Matrices, Packing, Pass, Work},
};

use super::{Host, layers::right_factor};
use crate::{
    Kernel, conv,
    element::{Element, typed},
    gemm,
};

impl Host {
    /// How it would pack a primitive's second operand, which has this type, and the `f32` that this
    /// takes. The packing depends on the sizes of the other operand as little as it can, so that the
    /// plans for many sizes share it.
    pub fn packing(work: &Work, dtype: DType) -> Option<(Packing, usize)> {
        let packing = match *work {
            Work::Product(product) if product.count == Extent::ONE => {
                let [_, columns, depth] = product.sizes;
                let factor = Matrices { step: Extent::ZERO, ..product.factors[1] };
                Packing {
                    sizes: [depth.constant()?, columns.constant()?],
                    factor,
                    form: Form::Panels,
                }
            }
            Work::Convolution(Convolution { conv, pass: Pass::Forward, .. }) => {
                let stride = Extent::fixed(conv.filter_len());
                Packing {
                    sizes: [conv.filter_len(), conv.filters],
                    factor: Matrices { offset: 0, step: Extent::ZERO, stride, transposed: true },
                    form: typed!(dtype, |T| conv::packed_form::<T>(conv))?,
                }
            }
            _ => return None,
        };
        Some((packing, typed!(dtype, |T| len::<T>(packing))))
    }
}

fn len<T: Element>(Packing { sizes: sizes @ [depth, columns], form, .. }: Packing) -> usize {
    match form {
        Form::Panels => gemm::packed_len::<T>(sizes),
        Form::PanelsAndPlain => {
            gemm::packed_len::<T>(sizes) + (depth * columns).div_ceil(T::PER_WORD)
        }
        Form::Winograd { kernel, tile } => {
            conv::planes_len::<T>([kernel, tile], [depth / (kernel * kernel), columns])
        }
    }
}

pub(super) fn prepare<T: Element>(packing: Packing) -> Result<Kernel> {
    let Packing { sizes: sizes @ [depth, columns], factor, form } = packing;
    Kernel::new(move |io| {
        let values = &io.input::<T>(0)[factor.offset..];
        let out = io.output::<f32>(0);
        if let Form::Winograd { kernel, tile } = form {
            let channels = depth / (kernel * kernel);
            return conv::pack_planes(io.cpu, [kernel, tile], [channels, columns], values, out);
        }
        let (panels, plain) = out.split_at_mut(gemm::packed_len::<T>(sizes));
        right_factor(values, factor, depth, io.batch()).pack_all(io.cpu, sizes, panels);
        if form == Form::PanelsAndPlain {
            let (plain, odd) = bytemuck::cast_slice_mut(plain).split_at_mut(depth * columns);
            plain.copy_from_slice(&values[..depth * columns]);
            odd.fill(T::default());
        }
    })
}
