//! Purine runs a network as a bipartite graph of ops and blobs, on an event-driven executor.
//!
//! A [`Model`] trains, evaluates and predicts:
//!
//! ```
//! use purine::{Data, Fit, Model, nn, optim::Optimizer};
//!
//! let net = nn::Sequential::new().then(nn::Flatten).then(nn::Linear::new(10));
//! let mut model = Model::new(&net, &[1, 28, 28])?;
//! let fit = Fit::new().epochs(2).optimizer(Optimizer::sgd(0.02).momentum(0.9));
//! let summary = model.fit(&Data::sample()?, fit)?;
//! assert!(summary.validation.and_then(|metrics| metrics.accuracy) > Some(0.7));
//! # Ok::<(), purine::Error>(())
//! ```
//!
//! A [`Graph`] is for everything else: wire any [`ops`], take gradients, and run compiled steps in
//! a loop of your own. [`custom`] adds new ops. Either level runs on several machines once it is
//! given a [`Job`].
//!
//! The library never prints, exits, installs a signal handler or joins a job unasked.

mod arena;
mod batch_norm;
mod cancel;
mod distribute;
mod executor;
mod graph;
mod hardware;
mod job;
mod load;
mod machine;
mod metric;
mod model;
mod report;
mod setup;
mod step;
mod store;
mod train;

pub use cancel::Cancel;
pub use distribute::{KvStore, Parallel, Updates, Wire, Worker};
pub use graph::Graph;
pub use hardware::hardware;
pub use job::{Job, JobOptions, Transport};
pub use metric::{Direction, Metric, Metrics, Scores};
#[doc(hidden)]
pub use model::{Evaluation, Measured, OnnxSession, TableDesign};
pub use model::{Inspection, Model, Predictor};
pub use purine_compile::gpu::{GpuOptions, gpus};
use purine_compile::{gpu, plan};
pub use purine_core::{
    BlobType, DType, Device, Dim, Element, Error, ErrorKind, Hint, Init, Place, Rank, Result,
    Setting, Shape, Size, Spelling, Tensor, file::Tensors,
};
#[doc(hidden)]
pub use purine_data::store as files;
pub use purine_data::{
    Column, Data, DataEvent, DataOptions, Dataset, MaskCoding, Normalization, Preprocessing,
};
pub use purine_interchange::{onnx::OnnxOptions, weights::Weights};
pub use purine_ops::{Blob, Builder, Recipe, network::Loss, nn, optim, zoo};
pub use report::StepTime;
#[doc(hidden)]
pub use setup::ModelSizes;
pub use step::Step;
pub use train::{Event, Fit, LearningRate, Plateau, Summary};

/// Functions that wire one op each, with the names and arguments of PyTorch's.
pub mod ops {
    pub use purine_ops::op::{
        Pair,
        activation::{
            abs, clamp, exp, gelu, gelu_tanh, hardsigmoid, hardswish, leaky_relu, log, log_sigmoid,
            mish, pow, relu, relu6, selu, sigmoid, silu, softplus, softsign, sqrt, tanh,
        },
        arithmetic::{mean, sum, weighted_sum},
        attention::{AttentionOptions, scaled_dot_product_attention},
        batched::matmul,
        broadcast::{eq, ge, gt, le, lt, masked_fill, ne, r#where},
        collective::{all_gather, all_reduce, reduce_scatter},
        conv::{ConvOptions, conv_transpose2d, conv2d},
        convert::{arange, arange_sized, cast},
        criteria::{
            CrossEntropyOptions, Reduction, binary_cross_entropy, binary_cross_entropy_with_logits,
            cross_entropy_with, l1_loss, mse_loss,
        },
        divergence::{huber_loss, kl_div, kl_div_batchmean, smooth_l1_loss},
        einsum::einsum,
        exact::{
            exact_abs, exact_add, exact_amax, exact_amin, exact_argmax, exact_argmin,
            exact_maximum, exact_minimum, exact_mul, exact_neg, exact_pow, exact_sub, exact_sum,
            exact_where, integer,
        },
        index::{embedding, gather},
        linear::{bias_add, linear},
        logic::{
            all, any, bitwise_and, bitwise_left_shift, bitwise_not, bitwise_or,
            bitwise_right_shift, bitwise_xor, isfinite, isinf, isnan, logical_and, logical_not,
            logical_or, logical_xor, to_bool,
        },
        loss::{accuracy, cross_entropy},
        lrn::local_response_norm,
        math::{
            acos, acosh, asin, asinh, atan, atan2, atanh, ceil, clamp_between, cos, cosh, erf,
            exp2, expm1, floor, floor_divide, fmod, log1p, log2, log10, maximum, minimum, power,
            reciprocal, remainder, round, rsqrt, sign, sin, sinh, tan, trunc, trunc_divide,
        },
        norm::batch_norm,
        normalize::{frozen_batch_norm, rms_norm},
        patches::{fold, sliding_windows, unfold},
        permute::{broadcast_to, permute, transpose},
        pool::{PoolOptions, avg_pool2d, global_avg_pool2d, max_pool2d},
        random::{dropout, random},
        rearrange::{diagonal, flip, repeat_interleave, roll, tile, tril, triu},
        rectifier::{celu, elu, glu, hardtanh, prelu},
        recurrent::{Cell, Recurrent, RecurrentOptions, RecurrentWeights, recurrent},
        reduce::{amax, amin, argmax, argmin, mean_over, sum_over},
        resample::{
            Interpolation, Padding, interpolate, interpolate_sized, pad, pad_sized, slice,
            slice_sized,
        },
        resize::{
            Coordinates, Filter, ResizeOptions, Rounding, adaptive_avg_pool, adaptive_max_pool,
            resize,
        },
        rotary::rotary_embedding,
        scan::{cumprod, cumsum},
        scatter::{
            Combine, index_add, index_copy, index_put, scatter, scatter_add, scatter_nd,
            scatter_reduce,
        },
        select::{gather_elements, gather_nd, index, index_select, one_hot},
        shape::{
            concat, flatten, narrow, narrow_sized, reshape, split, split_sized, squeeze, stack,
            unsqueeze,
        },
        size::size_value,
        softmax::{log_softmax, softmax},
        sort::{argsort, sort, topk},
        standardize::{group_norm, layer_norm},
        statistics::{logsumexp, normalize, prod, std, var, vector_norm},
        structural::{copy, full, stop_gradient},
        volume::{SlidingOptions, avg_pool, conv_transpose, convolution, max_pool},
    };
}

/// What an op of your own needs: implement [`Op`](custom::Op) and [`Compute`](custom::Compute),
/// [`register`](custom::register) it, and [`check`](custom::check) it.
pub mod custom {
    pub use purine_compile::check::check;
    pub use purine_core::{AnyOp, Backward, Batching, BlobId, Layout, Op, arity};
    pub use purine_ops::{
        Compute, Io, Kernel, Layouts, Signature, reference::Array, registry::register,
    };
}

/// Tables of named columns, and how a model encodes them.
pub mod table {
    pub use purine_data::table::{Column, Encoding, Table};
}

/// NumPy's `.npy` files.
pub mod npy {
    pub use purine_data::npy::{load, save};
}

/// Makes tests of the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/distributed.md")]
#[doc = include_str!("../../docs/gpus.md")]
struct Manual;
