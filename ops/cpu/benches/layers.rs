//! Times the three passes of typical convolutions in `f32` and in `bf16`, as a share of the `f32`
//! multiply-add peak. Arithmetic is counted as the direct method does it, so both Winograd's method
//! and `bf16` can exceed 100%. A layer of 1 × 1 filters is also a plain matrix product.
//!
//! Arguments keep only the layers whose description contains one of them.

use std::{error::Error, time::Instant};

use purine_core::{
    BlobType, DType, Extent,
    primitive::{Backend, Call, Conv, Convolution, Pass, Primitive, Window, Work},
};
use purine_cpu::{Cpu, Host, Io, Isa, Pool};

/// Batch, side, channels, filters, kernel, stride and groups.
const LAYERS: &[[usize; 7]] = &[
    [64, 28, 1, 20, 5, 1, 1],
    [64, 12, 20, 50, 5, 1, 1],
    [64, 32, 3, 192, 5, 1, 1],
    [64, 32, 192, 160, 1, 1, 1],
    [64, 32, 160, 96, 1, 1, 1],
    [64, 16, 96, 192, 5, 1, 1],
    [64, 16, 192, 192, 1, 1, 1],
    [64, 8, 192, 192, 3, 1, 1],
    [16, 224, 3, 64, 7, 2, 1],
    [32, 128, 3, 32, 3, 2, 1],
    [16, 56, 64, 64, 3, 1, 1],
    [16, 56, 64, 192, 3, 1, 1],
    [16, 56, 64, 128, 3, 2, 1],
    [16, 28, 128, 128, 3, 1, 1],
    [16, 28, 256, 128, 1, 1, 1],
    [16, 28, 256, 32, 1, 1, 1],
    [16, 28, 32, 96, 5, 1, 1],
    [16, 14, 512, 160, 1, 1, 1],
    [16, 14, 512, 24, 1, 1, 1],
    [16, 14, 256, 256, 3, 1, 1],
    [16, 14, 256, 512, 3, 2, 1],
    [16, 7, 512, 512, 3, 1, 1],
    [16, 7, 832, 256, 1, 1, 1],
    [32, 64, 32, 64, 1, 1, 1],
    [32, 32, 128, 128, 1, 1, 1],
    [32, 16, 256, 256, 1, 1, 1],
    [32, 8, 512, 512, 1, 1, 1],
    [32, 4, 1024, 1024, 1, 1, 1],
    [32, 64, 32, 32, 3, 1, 32],
    [32, 8, 512, 512, 3, 1, 512],
    [16, 56, 128, 128, 3, 1, 128],
    [16, 56, 128, 128, 3, 2, 128],
    [32, 112, 16, 64, 1, 1, 1],
    [32, 56, 72, 24, 1, 1, 1],
    [32, 14, 112, 672, 1, 1, 1],
    [32, 112, 64, 64, 3, 2, 64],
    [32, 28, 120, 120, 5, 1, 120],
    [8, 40, 96, 96, 7, 1, 96],
    [8, 10, 384, 384, 7, 1, 384],
    [16, 14, 192, 768, 1, 1, 1],
    [8, 16, 1536, 384, 1, 1, 1],
    [8, 7, 2048, 512, 1, 1, 1],
    [4, 16, 512, 2048, 1, 1, 1],
];

/// Bytes that start on a cache line, in huge pages, as a plan's do. As floats they are about 0.75.
fn buffer(bytes: usize) -> std::io::Result<memmap2::MmapMut> {
    let mut map = memmap2::MmapMut::map_anon(bytes.max(4))?;
    #[cfg(target_os = "linux")]
    map.advise(memmap2::Advice::HugePage)?;
    map.fill(0x3f);
    Ok(map)
}

/// The shortest of several runs of one pass, in seconds.
fn time(
    cpu: &Cpu,
    conv: Conv,
    batch: usize,
    pass: Pass,
    dtype: DType,
) -> Result<f64, Box<dyn Error>> {
    let [x, w, y] = conv.lens(batch).map(|len| BlobType::new(dtype, [len]));
    let (inputs, output) = match pass {
        Pass::Forward => (vec![x, w], y),
        Pass::InputGrad => (vec![y, w], x),
        Pass::WeightGrad => (vec![y, x], BlobType::new(DType::F32, w.shape)),
    };
    let [first, second, mut result] =
        [buffer(inputs[0].bytes(1)?)?, buffer(inputs[1].bytes(1)?)?, buffer(output.bytes(1)?)?];
    let work = Work::Convolution(Convolution { conv, pass, images: Extent::fixed(batch) });
    let call = Call { inputs, overwritten_by: vec![None; 2], batch: 1 };
    let kernel =
        Host { threads: cpu.pool.threads() }.prepare(&Primitive::new(work, vec![output]), &call)?;
    let mut scratch = buffer(kernel.scratch_bytes())?;
    let mut shortest = f64::INFINITY;
    for _ in 0..5 {
        let start = Instant::now();
        kernel.run(&mut Io {
            cpu,
            samples: 0..1,
            inputs: [&first[..], &second[..]].into_iter().collect(),
            outputs: [&mut result[..]].into_iter().collect(),
            scratch: &mut scratch,
        })?;
        shortest = shortest.min(start.elapsed().as_secs_f64());
    }
    Ok(shortest)
}

fn main() -> Result<(), Box<dyn Error>> {
    let threads = std::thread::available_parallelism()?.get();
    let cpu = Cpu::new(Pool::with_caller(threads)?, Isa::chosen()?);
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let dtypes = [DType::F32, DType::BF16];
    println!("The peak in GFLOP/s; then forward, input gradient and weight gradient in each type:");
    for &[batch, input, channels, filters, kernel, stride, groups] in LAYERS {
        let name =
            format!("{batch}x{input}x{input} {channels}>{filters} k{kernel} s{stride} g{groups}");
        if !wanted.is_empty() && !wanted.iter().any(|part| name.contains(part)) {
            continue;
        }
        let padding = kernel / 2;
        let output = (input + 2 * padding - kernel) / stride + 1;
        let windows = [Window { input, output, kernel, stride, padding, dilation: 1 }; 2];
        let conv = Conv { windows, channels, filters, groups };
        let flops = 2.0 * (conv.output_pixels(batch) * conv.lens(batch)[1]) as f64;
        // A shared machine's speed drifts.
        let peak = cpu.peak();
        print!("{name:30}{:4.0}", peak / 1e9);
        for &dtype in &dtypes[..1 + usize::from(cpu.isa().has_bf16())] {
            print!(" |");
            for pass in [Pass::Forward, Pass::InputGrad, Pass::WeightGrad] {
                let seconds = time(&cpu, conv, batch, pass, dtype)?;
                print!(" {:6.2} ms {:3.0}%", seconds * 1e3, 100.0 * flops / seconds / peak);
            }
        }
        println!();
    }
    Ok(())
}
