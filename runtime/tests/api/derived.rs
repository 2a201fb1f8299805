//! What a device derives from its weights stays in step with them, whatever changes them.

use purine::{
    Blob, DType, Device, Dim, Fit, GpuOptions, Graph, Init, Step, Tensor, Tensors, nn, ops,
    optim::Optimizer,
};
use purine_emulator::Emulator;

use crate::toy;

fn filled(dims: &[usize], value: f64) -> Tensor {
    Tensor::from_fn(DType::F32, dims, |_| value).unwrap()
}

#[test]
fn a_16_bit_weight_follows_its_own_step_another_step_and_a_loaded_value() {
    if !Emulator::gpus_here() {
        return;
    }
    let mut options = GpuOptions::default();
    options.dtype = DType::BF16;
    let g = Graph::new().gpu_options(options).unwrap();
    let total: Blob = g
        .on("gpu:0", || {
            let x = g.input("x", [Dim::BATCH, 8.into()]);
            let [w, v] = ["w", "v"].map(|name| g.parameter(name, &[8, 8], Init::Constant(4.0)));
            ops::sum(&(ops::matmul(&x, &w) + ops::matmul(&x, &v))) / 128.0
        })
        .unwrap();
    let descending = |by: f64| {
        let updates = g.on("gpu:0", || Optimizer::sgd(128.0 * by).minimize(&total));
        g.compile(&[("total", &total)], &updates.unwrap().unwrap()).unwrap()
    };
    let mut by_one = descending(1.0);
    let mut by_two = descending(2.0);
    let mut looking = g.compile_inference(&[("total", &total)]).unwrap();
    let x = filled(&[1, 8], 1.0);
    // The weights' common value, before the step changes it.
    let weight = |step: &mut Step| step.run(&[("x", &x)]).unwrap()["total"].iter().sum::<f64>();

    assert_eq!([(); 3].map(|()| weight(&mut by_one)), [4.0, 3.0, 2.0]);
    assert_eq!(weight(&mut looking), 1.0);
    assert_eq!(weight(&mut by_two), 1.0);
    assert_eq!(weight(&mut by_one), -1.0);
    assert_eq!([(); 2].map(|()| weight(&mut looking)), [-2.0; 2]);

    let mut state: Tensors = g.state_dict().unwrap();
    assert!(state.keys().all(|name| !name.contains("derived")), "{:?}", state.keys());
    state.extend(["w", "v"].map(|name| (name.into(), filled(&[8, 8], 9.0))));
    g.load_state_dict(&state).unwrap();
    assert_eq!(weight(&mut looking), 9.0);
    assert_eq!([(); 2].map(|()| weight(&mut by_one)), [9.0, 8.0]);
}

#[test]
fn folded_and_packed_weights_predict_as_new_ones_do_after_each_round_of_training() {
    predicts_with_current_weights(Device::Cpu(0));
    if Emulator::gpus_here() {
        predicts_with_current_weights(Device::Gpu(0));
    }
}

fn predicts_with_current_weights(device: Device) {
    let after_a_product = nn::Sequential::new()
        .then(nn::BatchNorm2d::new())
        .then(nn::Flatten)
        .then(nn::Linear::new(64).bias(false))
        .then(nn::BatchNorm2d::new());
    let mut model = toy::model(after_a_product);
    model.recipe.normalize = false;
    model.set_devices(&[device]).unwrap();
    let samples = toy::images(5).samples().unwrap();
    let predictor = model.predictor().unwrap();
    for _ in 0..2 {
        model.fit(&toy::data(16), Fit::new().steps(2)).unwrap();
        let mut on_cpu = purine::Model::from_bytes(&model.to_bytes().unwrap()).unwrap();
        on_cpu.set_devices(&[Device::Cpu(0)]).unwrap();
        toy::assert_close(
            &predictor.predict(&samples).unwrap(),
            on_cpu.predict(&samples).unwrap().iter(),
        );
    }
}
