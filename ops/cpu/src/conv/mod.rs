//! Convolution and its two gradients. There are three methods, and the sizes alone decide among them.

mod depthwise;
mod direct;
#[cfg(test)]
mod tests;
mod winograd;

use purine_core::primitive::{Conv, Form};
pub(crate) use winograd::{pack_planes, planes_len, with_tile as winograd};

use crate::{Cpu, Finish, element::Element};

/// One way to compute a convolution. Each pass says what scratch it needs for any batch up to one.
pub(crate) trait Method<T>: Send + Sync {
    /// The scratch for [`forward`](Self::forward).
    fn forward_scratch(&self, batch: usize) -> usize;
    /// `y = finish(x ⋆ w)`.
    fn forward(
        &self,
        cpu: &Cpu,
        operands: (&[T], Weights<T>),
        finish: Finish<T>,
        y: &mut [T],
        scratch: &mut [f32],
    );
    /// The scratch for [`input_grad`](Self::input_grad).
    fn input_grad_scratch(&self, batch: usize) -> usize;
    /// The gradient of the input, from `[dy, w]`.
    fn input_grad(
        &self,
        cpu: &Cpu,
        operands: [&[T]; 2],
        finish: Finish<T>,
        dx: &mut [T],
        scratch: &mut [f32],
    );
    /// The scratch for [`weight_grad`](Self::weight_grad).
    fn weight_grad_scratch(&self, batch: usize, threads: usize) -> usize;
    /// The gradient of the filters, summed over the batch, from `[dy, x]`.
    fn weight_grad(&self, cpu: &Cpu, operands: [&[T]; 2], dw: &mut [f32], scratch: &mut [f32]);
}

/// The filters of a forward pass.
#[derive(Clone, Copy)]
pub(crate) enum Weights<'a, T> {
    Plain(&'a [T]),
    /// In the form that the method multiplies by.
    Packed(&'a [f32]),
}

/// The fastest method for batches of about this size.
pub(crate) fn method<T: Element>(conv: Conv, batch: usize) -> Box<dyn Method<T>> {
    if conv.groups > 1 && [conv.channels, conv.filters] == [conv.groups; 2] {
        return Box::new(depthwise::Depthwise::new(conv));
    }
    match winograd::best_tile::<T>(conv, batch) {
        Some(tile) => winograd(conv, tile),
        None => direct(conv),
    }
}

pub(crate) fn direct<T: Element>(conv: Conv) -> Box<dyn Method<T>> {
    Box::new(direct::Direct(conv))
}

/// Whether [`method`] gives Winograd's.
pub(crate) fn takes_winograd<T: Element>(conv: Conv, batch: usize) -> bool {
    winograd::best_tile::<T>(conv, batch).is_some()
}

/// The form for filters that stay as they are, if they have one. It suits a single image, where
/// packing would cost the most. Only a large batch can pay for transforming the plain filters.
pub(crate) fn packed_form<T: Element>(conv: Conv) -> Option<Form> {
    const LARGE_BATCH: usize = 1 << 12;
    Some(match winograd::best_tile::<T>(conv, 1) {
        _ if conv.groups > 1 => return None,
        Some(tile) => Form::Winograd { kernel: conv.windows[0].kernel, tile },
        None if takes_winograd::<T>(conv, LARGE_BATCH) => Form::PanelsAndPlain,
        None => Form::Panels,
    })
}
